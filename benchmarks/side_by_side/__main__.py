"""Prints the host's CPU time for a step, as a ratio to vllm-ascend's, with what each gave the card.

Both engines are up at once and take turns, so that a change in the machine's speed meets both.
"""

import argparse
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.side_by_side.engine import (
    BATCHES,
    DTYPES,
    MAX_MODEL_LEN,
    MODEL,
    PREFILL_TOKENS,
    SAMPLING,
    Step,
)
from benchmarks.side_by_side.sides import OURS, PEER, RunningEngine, Side, environment, side
from benchmarks.targets import ratios, report
from tests.real_torch_npu.cann import Counts
from tests.support.network import isolated, require_isolation

TARGET, AIM = 0.8, 0.5
LONGEST, NOISE = MODEL["max_position_embeddings"], 1.1
ROUNDS = 9
STEPS = {"decode": 5, "prefill": 1}  # in one turn
PROFILED_STEPS = 20
# More than this for each request is logits or the like, on which the host's work is not timed
# truly: they read as zeros.
MAX_DOWNLOAD_BYTES = 64


class Result(NamedTuple):
    """Holds one engine's time for a step in each round, and its usual counts."""

    seconds: list[float]
    counts: Counts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.side_by_side", description=__doc__)
    choices = {
        "--side": [OURS, PEER],
        "--chip": list(DTYPES),
        "--mode": ["default", "eager"],
        "--case": [*SAMPLING, "prefill", "length"],
        "--batch": list(BATCHES),
    }
    for flag, values in choices.items():
        parser.add_argument(flag, nargs="+", type=type(values[0]), choices=values, default=values)
    parser.add_argument("--profile", action="store_true", help="print a profile of each cell too")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def describe(counts: Counts) -> str:
    return (
        f"{counts.launches} launches, {counts.replays} replays of {counts.replayed} kernels, "
        f"{counts.updates} updates, {counts.waits} waits, {counts.card_copies} copies on the card, "
        f"{counts.uploads} to it of {counts.uploaded_bytes:,} bytes, "
        f"{counts.downloads} from it of {counts.downloaded_bytes:,}"
    )


def measure(engines: list[RunningEngine], method: str) -> list[Result]:
    """Let the engines take turns, and return each one's result."""
    turns: dict[RunningEngine, list[list[Step]]] = {engine: [] for engine in engines}
    for number in range(ROUNDS):
        for engine in reversed(engines) if number % 2 else engines:
            turns[engine].append(engine.ask(method, STEPS[method]))
    results = []
    for rounds in turns.values():
        seconds = [statistics.median(step.seconds for step in turn) for turn in rounds]
        columns = zip(*(step.counts for turn in rounds for step in turn), strict=True)
        results.append(Result(seconds, Counts(*map(statistics.median_low, columns))))
    return results


def measure_decode(engines: list[RunningEngine], sampling: str, batch: int) -> list[Result]:
    for engine in engines:
        engine.ask("begin_decoding", sampling, batch)
    return measure(engines, "decode")


def print_ratio(cell: str, results: list[Result], batch: int | None) -> None:
    """Print a cell's heading. A prefill has no `batch`, and one side alone has no ratio."""
    if len(results) == 1:
        print(cell)
        return
    ours, theirs = results
    ratio, text = ratios(ours.seconds, theirs.seconds)
    if batch is None:
        print(f"{cell}: {text} (no target)")
        return
    is_timed_truly = ours.counts.downloaded_bytes <= MAX_DOWNLOAD_BYTES * batch
    text += "" if is_timed_truly else ", and more on real results"
    report(cell, text, f"{TARGET}, aim {AIM}", ratio <= TARGET and is_timed_truly)


def print_details(engines: list[RunningEngine], results: list[Result]) -> None:
    for engine, (seconds, counts) in zip(engines, results, strict=True):
        milliseconds = 1e3 * statistics.median(seconds)
        print(f"  {engine.label:11} {milliseconds:6.2f} ms; {describe(counts)}", flush=True)


def time_mode(sides: list[Side], mode: str, arguments: argparse.Namespace) -> None:
    title = f"{sides[0].chip}, {mode}"
    with ThreadPoolExecutor() as threads:
        engines = list(threads.map(lambda each: each.start(mode), sides))
    for engine in engines:
        print(f"{title}, {engine.label}: {engine.ask('describe')}")
    decodes = product((case for case in arguments.case if case in SAMPLING), arguments.batch)
    for case, batch in [*decodes, *[("prefill", None)] * ("prefill" in arguments.case)]:
        results = measure_decode(engines, case, batch) if batch else measure(engines, case)
        print_ratio(f"{title}, {case}, {batch or PREFILL_TOKENS}", results, batch)
        print_details(engines, results)
        for engine in engines if arguments.profile else ():
            print(engine.ask("profile", "decode" if batch else case, PROFILED_STEPS))
    if "length" in arguments.case and mode == "default" and sides[0].name == OURS:
        time_longest(title, [sides[0].start(mode, LONGEST), engines[0]])


def time_longest(title: str, engines: list[RunningEngine]) -> None:
    """Compare the overlay with itself: room for long requests must cost short ones nothing."""
    long, short = results = measure_decode(engines, "penalised", max(BATCHES))
    ratio, text = ratios(long.seconds, short.seconds)
    cell = f"{title}, penalised, {max(BATCHES)}, --max-model-len {LONGEST} / {MAX_MODEL_LEN}"
    report(cell, text, f"1, or within {NOISE}", ratio <= NOISE)
    print_details(engines, results)


def main() -> None:
    arguments = parse_arguments()
    if not arguments.isolated:
        for name in arguments.side:  # while there is a network to install from
            environment(name, arguments.chip[0])
        command = isolated(sys.executable, "-m", __package__, *sys.argv[1:], "--isolated")
        os.execvp(command[0], command)
    require_isolation()
    print(f"CPU time of the scheduler and the worker in a step: {OURS} / {PEER}", flush=True)
    for chip in arguments.chip:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            names = sorted(set(arguments.side))  # ours first
            sides = [stack.enter_context(side(name, chip, Path(folder))) for name in names]
            for mode in arguments.mode:
                time_mode(sides, mode, arguments)


if __name__ == "__main__":
    main()
