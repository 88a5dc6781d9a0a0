"""Starts a model with no card and no weights, on the simulator's shapes, and reports its sizes."""

from ascend_overlay.checks import child
from ascend_overlay.errors import OverlayError
from ascend_overlay.plan.command_line import CommandLine
from ascend_overlay.plan.sizing.result import USUAL_GIB, Sizes

_SECONDS = 3600


def size_up(line: CommandLine, chip: str, memory_gib: float | None) -> tuple[Sizes, CommandLine]:
    """Return the sizes, and the line with their blockers' edits. A child process finds them."""
    arguments = line.words(), chip, memory_gib or USUAL_GIB[chip]
    try:
        with child.start(f"{__name__}.search:in_child", *arguments, overlay_on=True) as planner:
            sizes, words = planner.receive(_SECONDS)
    except child.ChildFailed as error:
        raise OverlayError(
            f"The model could not be planned: {error}. --flags-only checks the rest."
        ) from None
    return Sizes.from_json(sizes), CommandLine.read(words)
