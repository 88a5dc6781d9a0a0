"""Time to first token with no cache, vLLM's own prefix cache, and the pool in each mode.

The pool's servers keep no prefix cache, and its one segment is in another process. The servers take
turns, so that a change in the machine's load meets all.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from ascend_overlay.math_utils import cdiv
from benchmarks.serving import FLAGS, PROMPT_TOKENS, ROUNDS, deployed, first_token_seconds
from benchmarks.targets import ratios
from tests.support.deepseek_v4_exports import save_floats
from tests.support.deployment import POOL, connector
from tests.support.models import SMOLLM2, random_prompts
from tests.support.pool_client import PoolClient

NO_CACHE, LOCAL = "No cache", "Local prefix cache"
MODES = {"Pool, whole blocks": False, "Pool, layerwise": True}
Seconds = dict[str, list[float]]
# The tests' model, which has the published head sizes and window, with the published selection.
_DEEPSEEK_V4 = {"hidden_size": 256, "index_topk": 512}


class Workload(NamedTuple):
    model: str | Path
    prompt_tokens: int
    alignment: int  # hits end at its multiples
    flags: tuple[str, ...]


def smollm2(block_size: int, folder: Path) -> Workload:
    return Workload(SMOLLM2, PROMPT_TOKENS, block_size, FLAGS)


def deepseek_v4(block_size: int, folder: Path) -> Workload:
    """Has random weights, and the shortest prompt of which 90% can be a hit."""
    alignment = 128 * block_size
    tokens = cdiv(alignment * 10, 9)
    flags = *FLAGS, f"--max-model-len={tokens + 1}", "--skip-tokenizer-init"
    return Workload(save_floats(folder, **_DEEPSEEK_V4), tokens, alignment, flags)


WORKLOADS = {"smollm2": smollm2, "deepseek-v4": deepseek_v4}


def measure(rounds: int, block_size: int, workload: Workload) -> tuple[Seconds, Seconds]:
    """The first tokens' times, and those of a cold prefill until all of it is saved."""
    first_token: Seconds = defaultdict(list)
    cold: Seconds = defaultdict(list)
    model, tokens, alignment, flags = workload
    flags += (f"--block-size={block_size}",)
    num_shared = tokens * 9 // 10
    with deployed() as deployment:
        master = deployment.master()
        deployment.enter_context(PoolClient(master, 2**32))
        env = master.env | {"MOONCAKE_GLOBAL_SEGMENT_SIZE": "0"}
        servers = {LOCAL: deployment.serve("cpu", model, None, base=flags).ready()}
        for name, layerwise in MODES.items():
            transfer, flag = (
                connector(POOL, "both", use_layerwise=layerwise),
                "--no-enable-prefix-caching",
            )
            servers[name] = deployment.serve(
                "cpu", model, transfer, flag, env=env, base=flags
            ).ready()
        for turn, (name, server) in enumerate([*servers.items()] * (rounds + 1)):
            shared, *endings = random_prompts([num_shared, *[tokens - num_shared] * 4], seed=turn)
            began = time.perf_counter()
            alone = first_token_seconds(server, shared + endings[0])
            while name != LOCAL and server.metric("vllm:ascend_kv_pool_blocks_held"):
                time.sleep(0.02)
            counter = f"vllm:{'' if name == LOCAL else 'external_'}prefix_cache_hits_total"
            until_saved, hits = time.perf_counter() - began, server.metric(counter)
            warm = statistics.median(first_token_seconds(server, shared + e) for e in endings[1:])
            server.settle()
            assert server.metric(counter) - hits == 3 * (num_shared - num_shared % alignment)
            if turn >= len(servers):
                first_token[NO_CACHE] += [alone] * (name == LOCAL)
                first_token[name].append(warm)
                cold[name].append(until_saved)
    return first_token, cold


def _ratio(over: list[float], under: list[float]) -> str:
    return ratios(over, under)[1]


def plot(first_token: Seconds, cold: Seconds, path: Path) -> None:
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    titles = "First token, with 90% of the prompt shared", "A cold prefill, until it is saved"
    for axes, title, seconds in zip(
        figure.subplots(1, 2), titles, (first_token, cold), strict=True
    ):
        medians = [statistics.median(each) for each in seconds.values()]
        axes.bar_label(axes.barh(list(seconds), medians), fmt="%.2f", padding=3)
        axes.set(title=title, xlabel="seconds", xlim=(0, 1.15 * max(medians)))
        axes.invert_yaxis()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--model", choices=WORKLOADS, default="smollm2")
    parser.add_argument(
        "--plot", type=Path, help="by default docs/internals/pool.png, for smollm2 alone"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workload = WORKLOADS[arguments.model](arguments.block_size, Path(folder))
        first_token, cold = measure(arguments.rounds, arguments.block_size, workload)
    for name, seconds in first_token.items():
        print(
            f"{name}: {statistics.median(seconds):.2f} s; "
            f"times as fast as no cache: {_ratio(first_token[NO_CACHE], seconds)}; "
            f"times the local cache's: {_ratio(seconds, first_token[LOCAL])}"
        )
    for name in MODES:
        print(f"{name}: a prefill and its saving, to a prefill: {_ratio(cold[name], cold[LOCAL])}")
    if arguments.plot or arguments.model == "smollm2":
        plot(first_token, cold, arguments.plot or Path("docs/internals/pool.png"))


if __name__ == "__main__":
    main()
