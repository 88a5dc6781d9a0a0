"""Plans a command line and, if the model does not fit, looks for flags with which it does."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ascend_overlay.blockers import Blocker
from ascend_overlay.plan.devices import PIPELINE, TENSOR
from ascend_overlay.plan.sizing.result import Sizes

if TYPE_CHECKING:
    from ascend_overlay.plan.sizing.engine import Attempt

_LENGTH = "--max-model-len"
_LARGE_CACHE = re.compile(
    r"(--kv-cache-memory-bytes) asks|Lower [a-z ]*(--num-gpu-blocks-override)"
)
_MOST_TENSOR = {"310p": 8, "a2": 8, "a3": 16}  # the devices of one host
_STAGES = (1, 2, 4, 8)
_WEIGHTS_SHARE = 0.8  # of a device, beyond which a layout is not worth a try
_MOST_TRIES = 3
_SHORTEST = 4096  # a lower --max-model-len is advised only if no more devices help


def plan(serve_args: Sequence[str], chip: str, memory_gib: float) -> Sizes:
    """Return the sizes. This process must have the chip's simulator, and must not have used it."""
    from ascend_overlay.plan.sizing.engine import attempt
    from ascend_overlay.runner.memory import ASK_PLAN

    memory = int(memory_gib * 2**30)
    first = attempt(serve_args, memory)
    if first.fault is None:
        return first.sizes
    if not first.is_about_size:
        fix = "" if first.fault.is_refusal else "If the flags and config.json are right, report it."
        return replace(first.sizes, blockers=[Blocker("the model", first.fault.message, fix)])

    why = first.fault.message.removesuffix(f" {ASK_PLAN}")
    if too_large := _LARGE_CACHE.search(why):
        flag = too_large[1] or too_large[2]
        return replace(first.sizes, blockers=[Blocker(flag, why, "Leave it out.", {flag: None})])

    def works(flags: dict[str, str]) -> "Attempt":
        words = (word for pair in flags.items() for word in pair)
        return attempt([*serve_args, *words, "--enforce-eager"], memory)

    flags = _shorter(first, _SHORTEST)
    for layout in [] if flags else _layouts(first, chip)[:_MOST_TRIES]:
        tried = works(layout)
        if (length := _shorter(tried, _SHORTEST)) or tried.fault is None:
            flags = layout | length
            break
    flags = flags or _shorter(first, 1)
    fix = f"Use {' '.join(f'{flag} {value}' for flag, value in flags.items())}."
    if not flags:
        fix = "Serve a quantized checkpoint, or a smaller model."
        if "The cache begins at" in why:
            fix = "Raise --gpu-memory-utilization."
        fix = f"No larger layout that was tried fits. {fix}"
    what = "the model's size"
    return replace(first.sizes, blockers=[Blocker(what, why, fix, flags)])


def _shorter(tried: "Attempt", least: int) -> dict[str, str]:
    """Return the flag for the length that vLLM says the cache would hold, if that is enough."""
    found = tried.fault and re.search(r"maximum model length is (\d+)", tried.fault.message)
    return {_LENGTH: found[1]} if found and int(found[1]) >= least else {}


def _layouts(first: "Attempt", chip: str) -> list[dict[str, str]]:
    """List the layouts that may fit, with the fewest devices first."""
    tensor, stages, heads = first.layout
    sizes = [n for n in (1, 2, 4, 8, 16) if n <= _MOST_TENSOR[chip] and heads.can_share(n)]
    layouts = [(n, 1) for n in sizes] + [(sizes[-1], count) for count in _STAGES[1:]]
    least = sum(first.sizes.weight_bytes) / (_WEIGHTS_SHARE * first.sizes.memory_bytes)
    least = max(least, tensor * stages + 1)
    return [
        {TENSOR: str(n)} | ({PIPELINE: str(count)} if count != stages else {})
        for n, count in layouts
        if n * count >= least
    ]
