"""How fast scattered blocks pass between two processes, beside Mooncake alone and vLLM's connector.

The three take turns, so that a change in the machine's load meets all.
"""

import argparse
import os
import random
import signal
import statistics

from benchmarks import transfer_ends as ends
from benchmarks.targets import ratios, report
from tests.support.network import require_isolation
from tests.support.processes import LOOPBACK_ONLY, child, overlay_on

TOKENS = 2048
CACHE_TOKENS = 2 * TOKENS


def measure(block_size: int, rounds: int) -> dict[str, list[float]]:
    env = overlay_on("cpu", MC_FORCE_TCP="1", VLLM_LOGGING_LEVEL="WARNING", GLOG_minloglevel="1")
    blocks, chance = CACHE_TOKENS // block_size, random.Random(0)
    seconds: dict[str, list[float]] = {way: [] for way in ends.WAYS}
    with child(env) as prefiller, child(env) as decoder:
        processes = [prefiller(os.getpid), decoder(os.getpid)]
        try:
            prefiller(ends.set_up, "producer", blocks, block_size)
            decoder(ends.set_up, "consumer", blocks, block_size)
            for number in range(rounds + 1):
                sources, targets = (
                    chance.sample(range(1, blocks), TOKENS // block_size) for _ in "12"
                )
                for way, taken in seconds.items():
                    offered = prefiller(ends.offer, way, number, sources)
                    taken.append(decoder(ends.timed_fetch, way, number, targets, offered))
        finally:
            for pid in processes:  # vLLM's connector has threads that would keep them
                os.kill(pid, signal.SIGKILL)
    return {way: taken[1:] for way, taken in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block-sizes", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    require_isolation()
    os.environ.update(LOOPBACK_ONLY)
    nbytes = TOKENS * ends.LAYERS * 2 * ends.HEADS * ends.HEAD_SIZE * 2
    for block_size in arguments.block_sizes:
        seconds = measure(block_size, arguments.rounds)
        print(f"{nbytes / 2**20:.0f} MiB in scattered blocks of {block_size} tokens")
        for way, taken in seconds.items():
            shares = [
                bare / own for bare, own in zip(seconds["Mooncake alone"], taken, strict=True)
            ]
            print(
                f"  {way}: {nbytes / statistics.median(taken) / 1e9:.2f} GB/s, "
                f"{statistics.median(shares):.0%} of Mooncake alone "
                f"({min(shares):.0%} to {max(shares):.0%})"
            )
        _, ours, vllms = seconds.values()
        ratio, text = ratios(vllms, ours)
        report("  our speed to vLLM's", text, "at least 1", ratio >= 1)


if __name__ == "__main__":
    main()
