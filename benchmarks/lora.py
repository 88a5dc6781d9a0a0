"""A batch of 8 with four rank-16 adapters on every linear layer, beside the base model.

Both are engines of their own, and the base model's has no --enable-lora. They take turns, so that
a change in the machine's load meets both. A decode is timed from the step of the first tokens.
"""

import statistics
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.engines import device_parser, driver
from benchmarks.targets import ratios, report
from tests.serving.lora.adapters import make_adapter
from tests.support import offline
from tests.support.models import SMOLLM2, random_prompts
from tests.support.stepping import Planned, serve

BATCH, ADAPTERS, RANK = 8, 4, 16
PROMPT_TOKENS, NEW_TOKENS = 128, 32
OPTIONS = {"max_model_len": 256, "kv_cache_memory_bytes": 2**28, "use_tqdm_on_load": False}
LORA = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK}

Lora = dict[str, Any] | None
_engines: dict[bool, Any] = {}  # in the driver, by whether LoRA is enabled


def start() -> None:
    for has_lora in False, True:
        offline.start(SMOLLM2, **OPTIONS | (LORA if has_lora else {}))
        _engines[has_lora] = offline.take_newest()


def stop() -> None:
    for llm in _engines.values():
        offline.restore(llm)
        offline.stop()


def decode_speed(has_lora: bool, loras: list[Lora], new_tokens: int) -> float:
    """Tokens a second, in the steps in which all requests decode."""
    prompts = random_prompts([PROMPT_TOKENS] * BATCH, seed=0)
    options = {"max_tokens": new_tokens}
    planned = [Planned(x, options, lora=loras[n % len(loras)]) for n, x in enumerate(prompts)]
    times: list[float] = []
    offline.restore(_engines[has_lora])
    serve(planned, lambda: times.append(time.perf_counter()))
    offline.take_newest()
    steps = new_tokens - 4  # the requests reach the engine, and so end, up to a few steps apart
    return BATCH * steps / (times[-3] - times[-3 - steps])


def main() -> None:
    parser = device_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with driver(arguments.device) as call, tempfile.TemporaryDirectory() as folder:
        settings = {"r": RANK, "lora_alpha": 1, "target_modules": "all-linear"}
        loras = [
            make_adapter(SMOLLM2, Path(folder, str(n)), seed=n, merged=False, **settings).lora
            for n in range(ADAPTERS)
        ]
        call(start)
        sides = (False, [None]), (True, loras), (True, [None])
        rounds = [
            [call(decode_speed, *side, NEW_TOKENS if number else 6) for side in sides]
            for number in range(arguments.rounds + 1)
        ]
        call(stop)
    base, tuned, plain = zip(*rounds[1:], strict=True)
    print(
        f"{SMOLLM2}, vllm {metadata.version('vllm')}, {PROMPT_TOKENS} tokens in, {NEW_TOKENS} out"
    )
    print(f"tokens a second: {statistics.median(tuned):.1f} beside {statistics.median(base):.1f}")
    ratio, text = ratios(tuned, base)
    report("with adapters, to the base model", text, "at least 0.8", ratio >= 0.8)
    print(f"plain requests under --enable-lora, to the base model: {ratios(plain, base)[1]}")


if __name__ == "__main__":
    main()
