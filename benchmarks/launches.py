"""What a decode step asks of the card, for every family and kind of request, on both chips.

These are the simulator's counts, at published models' widths: see docs/internals/performance.md.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.targets import report
from tests.support.drivers import drivers
from tests.support.processes import LOOPBACK_ONLY
from tests.support.real_widths import BOTH_CHIPS, MODELS
from tests.support.step_costs import BATCHES, MOST_BYTES, REQUESTS, Cost, measure

# One model of each family. `--model` takes the others.
FAMILIES = (
    *("Qwen2.5-1.5B", "Gemma-3-1B", "Ministral-8B", "Qwen1.5-MoE-A2.7B", "Qwen3.5-4B"),
    *("Granite-4.0-H-Tiny", "DeepSeek-V2-Lite", "DeepSeek-V3.2", "Qwen3-VL-2B"),
    *("Qwen3-1.7B-W8A8", "Qwen3-1.7B-W4A8", "Qwen3-1.7B-W8A8-C8"),
)


class Step(NamedTuple):
    request: str
    batch: int
    cost: Cost


class Target(NamedTuple):
    column: str
    figure: str
    most: float
    find: Callable[[Step], float | None]  # None where the target does not apply


TARGETS = (
    Target("launches", "launches in a step", 25, lambda s: sum(s.cost.counts["launches"].values())),
    Target("waits", "waits in a step", 1, lambda s: s.cost.counts["waits"]),
    Target(
        "between",
        "waits between two steps' launches, with no grammar",
        0,
        lambda s: None if s.request == "grammar" else s.cost.counts["drains"],
    ),
    Target(
        "to host",
        "bytes to the host for each request, with no logprobs",
        64,
        lambda s: None if s.request == "logprobs" else s.cost.counts["bytes_to_host"] / s.batch,
    ),
    *(
        Target(
            f"bytes@{batch}",
            f"bytes moved to those needed, at batch {batch}",
            MOST_BYTES,
            lambda s, batch=batch: s.cost.ratio if s.batch == batch else None,  # type: ignore[misc]
        )
        for batch in BATCHES
    ),
    Target("recurrent", "launches in a recurrent layer", 40, lambda s: s.cost.recurrent_launches),
)


def _worst(target: Target, steps: list[Step]) -> float | None:
    return max((x for x in map(target.find, steps) if x is not None), default=None)


def _text(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}".removesuffix(".00")


def _cells(steps: list[Step]) -> Iterator[str]:
    for target in TARGETS:
        worst = _worst(target, steps)
        yield _text(worst) + ("*" if worst is not None and worst > target.most else "")
    yield str(max(step.cost.counts["graph_updates"] for step in steps))


def _print_row(title: str, cells: list[str] | Iterator[str]) -> None:
    print(f"{title:<28}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", nargs="+", choices=BOTH_CHIPS, default=BOTH_CHIPS)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=FAMILIES)
    options = parser.parse_args()
    os.environ.update(LOOPBACK_ONLY, VLLM_LOGGING_LEVEL="ERROR", TRANSFORMERS_VERBOSITY="error")
    print(f"Each count is the most over batches {BATCHES}, and * marks a missed target.")
    print("The updates are those of a model with one layer of each kind.")
    found: dict[str, list[Step]] = {}
    with drivers() as driver:
        for chip in options.chip:
            for name in (name for name in options.model if chip in MODELS[name].chips):
                costs = measure(driver, chip, MODELS[name])
                steps = found[f"{name} on the {chip}"] = [Step(*k, x) for k, x in costs.items()]
                print()
                _print_row(f"{name}, {chip}", [*(each.column for each in TARGETS), "updates"])
                _print_row("  at most", [f"{each.most:g}" for each in TARGETS])
                for request in REQUESTS:
                    _print_row(f"  {request}", _cells([x for x in steps if x.request == request]))
    print()
    for target in TARGETS:
        worst = {
            name: x for name, steps in found.items() if (x := _worst(target, steps)) is not None
        }
        missed = [f"{_text(x)} for {name}" for name, x in worst.items() if x > target.most]
        text = "; ".join(missed) or _text(max(worst.values(), default=None))
        report(target.figure, text, f"at most {target.most:g}", not missed)


if __name__ == "__main__":
    main()
