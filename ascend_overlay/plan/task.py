"""Makes a plan in a child of the command, which imports vLLM once for the flags and the model."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ascend_overlay.plan import process
from ascend_overlay.plan.command_line import CommandLine
from ascend_overlay.plan.sizing import search
from ascend_overlay.plan.sizing.result import Sizes

if TYPE_CHECKING:
    from ascend_overlay.plan.review import Review


def in_child(
    words: list[str], chip: str, memory_gib: float | None, architecture: str | None
) -> Iterator[dict[str, Any]]:
    """Yield the review, with the model's sizes unless `memory_gib` is None."""
    process.is_planning = True
    import_module("vllm.platforms").current_platform  # noqa: B018  (resolved when first read)
    from ascend_overlay.plan.review import review, without_secrets

    if memory_gib is None:
        found, figures = review(words, True, architecture), {}
    else:
        found, sizes = review_and_size(words, chip, memory_gib)
        figures = asdict(sizes)
    yield figures | asdict(without_secrets(found, words))


def review_and_size(words: list[str], chip: str, memory_gib: float) -> tuple["Review", Sizes]:
    """Return the review, with the blockers and edits that the model's size adds, and the sizes."""
    from ascend_overlay.plan.parsing import serve_parser
    from ascend_overlay.plan.review import edits_of, review

    found = review(words, False)
    if not all(each.edits for each in found.blockers):  # so the corrected line has some left
        return found, Sizes(int(memory_gib * 2**30))
    line = CommandLine.read(found.words)
    os.environ.update(line.variables)
    sizes = search.plan(line.arguments, chip, memory_gib)
    found.blockers += sizes.blockers
    if edits := edits_of(sizes.blockers):
        parser = serve_parser()
        # Other sizes may not suit the connector's settings, or the list of visible cards.
        again = review(parser.editor.edited(parser.with_config_file(line), edits).words(), False)
        found = replace(found, words=again.words, blockers=found.blockers + again.blockers)
    return found, sizes
