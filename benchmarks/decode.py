"""Decode and prefill through `vllm serve`, beside transformers' `generate` and the matmuls alone.

A decode is timed from the moment that every request has its first token, so prefill is left out.
After the warm-up both sides have the prompts cached, which saves the benchmark's time. They take
turns, so that a change in the machine's load meets all of them.
"""

import json
import statistics
import tempfile
import time
from importlib import metadata
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.engines import Call, device_parser, driver
from benchmarks.serving import first_token_seconds
from benchmarks.targets import ratios, report
from tests.support.models import SMOLLM2, random_prompts
from tests.support.processes import overlay_on
from tests.support.server import Server, serve

PROMPT_TOKENS = 128
LONG_PROMPT_TOKENS = 2048
NEW_TOKENS = 32
WARM_UP_TOKENS = 4
MATMUL_STEPS = 8
SIDES = "transformers", "overlay", "the matmuls alone"
FLAGS = "--max-model-len=2176", "--max-num-batched-tokens=4096", "--kv-cache-memory-bytes=1G"


def overlay_speed(server: Server, prompts: list[list[int]], new_tokens: int) -> float:
    options = {"max_tokens": new_tokens, "ignore_eos": True, "return_token_ids": True}
    response = server.post("completions", prompt=prompts, stream=True, **options)
    response.raise_for_status()
    waiting, tokens, start = set(range(len(prompts))), 0, 0.0
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data: {"):
            (choice,) = json.loads(line.removeprefix(b"data: "))["choices"]
            if waiting:
                waiting.discard(choice["index"])
                start = time.perf_counter()
            else:
                tokens += len(choice["token_ids"])
    return tokens / (time.perf_counter() - start)


def time_decode(server: Server, peer: Call, batch: int, rounds: int) -> list[float]:
    """The median speed of each of SIDES."""
    prompts = random_prompts([PROMPT_TOKENS] * batch, seed=batch)

    def one_round(new_tokens: int) -> tuple[float, float, float]:
        _, first, *later = peer(peers.token_times, prompts, new_tokens, cached=True)
        theirs = batch * len(later) / (later[-1] - first)
        ours = overlay_speed(server, prompts, new_tokens)
        return theirs, ours, peer(peers.matmul_speed, batch, MATMUL_STEPS)

    one_round(WARM_UP_TOKENS)
    timed = [one_round(NEW_TOKENS) for _ in range(rounds)]
    theirs, ours, floor = sides = list(zip(*timed, strict=True))
    speeds = [statistics.median(side) for side in sides]
    print(f"batch {batch}:", ", ".join(f"{a} {b:.1f}" for a, b in zip(SIDES, speeds, strict=True)))
    (ratio, text), wanted = ratios(ours, theirs), 1.2 if batch == 1 else 1.5
    report("  to transformers", text, f"at least {wanted}", ratio >= wanted)
    ratio, text = ratios(ours, floor)
    report("  to the matmuls alone", text, "0.8, as an aim beyond that", ratio >= 0.8)
    return speeds


def time_prefill(server: Server, peer: Call, rounds: int) -> None:
    def one_round(prompt: list[int]) -> tuple[float, float]:
        start, first = peer(peers.token_times, [prompt], 1)
        return first - start, first_token_seconds(server, prompt)

    prompts = random_prompts([LONG_PROMPT_TOKENS] * rounds, seed=0)  # which share no prefix
    theirs, ours = zip(*map(one_round, prompts), strict=True)
    ratio, text = ratios(theirs, ours)
    text += f", {statistics.median(ours):.2f} s beside {statistics.median(theirs):.2f} s"
    figure = f"prefill of {LONG_PROMPT_TOKENS} tokens, to transformers' speed"
    report(figure, text, "at least 1", ratio >= 1)


def plot(speeds: dict[int, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 2), layout="constrained")
    row = figure.subplots(1, len(speeds), sharey=True, squeeze=False)[0]
    for axes, (batch, medians) in zip(row, speeds.items(), strict=True):
        axes.bar_label(axes.barh(SIDES, medians, color=["C7", "C0", "C7"]), fmt="%.0f", padding=3)
        axes.set(title=f"Batch {batch}", xlabel="tokens a second", xlim=(0, 1.2 * max(medians)))
    row[0].invert_yaxis()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("docs/internals/decode.png"))
    arguments = parser.parse_args()

    env = overlay_on(arguments.device)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("vllm", "transformers"))
    with (
        driver(arguments.device) as peer,
        tempfile.TemporaryDirectory() as folder,
        serve(SMOLLM2, *FLAGS, env=env, folder=Path(folder)) as server,
    ):
        print(f"{SMOLLM2}, {peer(peers.describe)}, {versions}")
        print(f"{PROMPT_TOKENS} tokens in, {NEW_TOKENS} out; tokens a second, median of the rounds")
        speeds = {n: time_decode(server, peer, n, arguments.rounds) for n in arguments.batches}
        time_prefill(server, peer, arguments.rounds)
    plot(speeds, arguments.plot)


if __name__ == "__main__":
    main()
