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

from benchmarks.side_by_side.engine import BATCHES, DTYPES, PREFILL_TOKENS, SAMPLING, Step
from benchmarks.side_by_side.sides import OURS, PEER, Side, environment, side
from benchmarks.targets import ratios, report
from tests.real_torch_npu.cann import Counts
from tests.support.network import isolated, require_isolation

TARGET, AIM = 0.8, 0.5
ROUNDS = 9
STEPS = {"decode": 5, "prefill": 1}  # in one turn
PROFILED_STEPS = 20
# More than this for each request is logits or the like, on which the host's work is not timed
# truly: they read as zeros.
MAX_DOWNLOAD_BYTES = 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.side_by_side", description=__doc__)
    choices = {
        "--side": [OURS, PEER],
        "--chip": list(DTYPES),
        "--mode": ["default", "eager"],
        "--case": [*SAMPLING, "prefill"],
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


def time_cell(sides: list[Side], cell: str, method: str, batch: int, profile: bool) -> None:
    turns: dict[str, list[list[Step]]] = {each.name: [] for each in sides}
    for number in range(ROUNDS):
        for each in reversed(sides) if number % 2 else sides:
            turns[each.name].append(each.ask(method, STEPS[method]))
    times, counts = {}, {}
    for name, rounds in turns.items():
        times[name] = [statistics.median(step.seconds for step in turn) for turn in rounds]
        columns = zip(*(step.counts for turn in rounds for step in turn), strict=True)
        counts[name] = Counts(*map(statistics.median_low, columns))
    if len(sides) == 1:
        print(cell)
    else:
        ratio, text = ratios(times[OURS], times[PEER])
        is_timed_truly = counts[OURS].downloaded_bytes <= MAX_DOWNLOAD_BYTES * batch
        text += "" if is_timed_truly else ", and more on real results"
        if method == "decode":
            report(cell, text, f"{TARGET}, aim {AIM}", ratio <= TARGET and is_timed_truly)
        else:
            print(f"{cell}: {text} (no target)")
    for each in sides:
        milliseconds = 1e3 * statistics.median(times[each.name])
        print(f"  {each.name:11} {milliseconds:6.2f} ms; {describe(counts[each.name])}", flush=True)
        if profile:
            print(each.ask("profile", method, PROFILED_STEPS))


def time_mode(sides: list[Side], chip: str, mode: str, arguments: argparse.Namespace) -> None:
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda each: each.start(mode), sides))
    for each in sides:
        print(f"{chip}, {mode}, {each.name}: {each.ask('describe')}")
    for case, batch in product(arguments.case, arguments.batch):
        if case in SAMPLING:
            for each in sides:
                each.ask("begin_decoding", case, batch)
            time_cell(sides, f"{chip}, {mode}, {case}, {batch}", "decode", batch, arguments.profile)
    if "prefill" in arguments.case:
        cell = f"{chip}, {mode}, prefill of {PREFILL_TOKENS}"
        time_cell(sides, cell, "prefill", 1, arguments.profile)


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
            sides = [stack.enter_context(side(x, chip, Path(folder))) for x in arguments.side]
            for mode in arguments.mode:
                time_mode(sides, chip, mode, arguments)


if __name__ == "__main__":
    main()
