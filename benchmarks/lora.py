"""A batch of 8 with four rank-16 adapters on every linear layer, beside the base model.

Each side is an engine in a process of its own, and the base model's has no --enable-lora. They
take turns step by step, so that a change in the machine's load meets both.
"""

import os
import statistics
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.engines import Call, device_parser, driver
from benchmarks.targets import ratios, report
from tests.serving.lora.adapters import make_adapter
from tests.support import offline
from tests.support.models import SMOLLM2, random_prompts

BATCH, ADAPTERS, RANK = 8, 4, 16
PROMPT_TOKENS, ROUND_STEPS, WARM_UP_STEPS = 64, 12, 4
OPTIONS = {"max_model_len": 512, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**28}
LORA = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK}

Lora = dict[str, Any] | None


def add_batch(loras: list[Lora], new_tokens: int) -> None:
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    for number, prompt in enumerate(random_prompts([PROMPT_TOKENS] * BATCH, seed=0)):
        lora = offline.lora_request(loras[number % len(loras)])
        inputs = {"prompt_token_ids": prompt}
        offline.newest().llm_engine.add_request(str(number), inputs, params, lora_request=lora)


def step_seconds() -> float:
    start = time.perf_counter()
    offline.newest().llm_engine.step()
    return time.perf_counter() - start


def finish() -> None:
    while offline.newest().llm_engine.has_unfinished_requests():
        step_seconds()


def compare(base: Call, tuned: Call, loras: list[Lora], rounds: int) -> tuple[float, str]:
    """The second engine's speed over the first's, by each round's median step."""
    steps = WARM_UP_STEPS + rounds * ROUND_STEPS
    base(add_batch, [None], steps)
    tuned(add_batch, loras, steps)
    times = [(base(step_seconds), tuned(step_seconds)) for _ in range(steps)][WARM_UP_STEPS:]
    for call in base, tuned:
        call(finish)
    theirs, ours = (
        [statistics.median(side[n : n + ROUND_STEPS]) for n in range(0, len(side), ROUND_STEPS)]
        for side in zip(*times, strict=True)
    )
    ratio, text = ratios(theirs, ours)
    return ratio, f"{text}, where the base model's step takes {statistics.median(theirs):.3f} s"


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that a step runs only when it is timed
    settings = {"r": RANK, "lora_alpha": 1, "target_modules": "all-linear"}
    with (
        driver(arguments.device) as base,
        driver(arguments.device) as tuned,
        tempfile.TemporaryDirectory() as folder,
    ):
        loras = [
            make_adapter(SMOLLM2, Path(folder, str(n)), seed=n, merged=False, **settings).lora
            for n in range(ADAPTERS)
        ]
        base(offline.start, SMOLLM2, **OPTIONS)
        tuned(offline.start, SMOLLM2, **OPTIONS | LORA)
        print(f"{SMOLLM2}, vllm {metadata.version('vllm')}, prompts of {PROMPT_TOKENS} tokens")
        ratio, text = compare(base, tuned, loras, arguments.rounds)
        report("with adapters, to the base model's speed", text, "at least 0.8", ratio >= 0.8)
        print("plain requests under --enable-lora:", compare(base, tuned, [None], 2)[1])


if __name__ == "__main__":
    main()
