"""The memory that a prompt takes in one step, its cache included, at up to ten times 2,048 tokens.

The model has SmolLM2-135M's widths and two layers, with random weights and room for such prompts.
"""

import ctypes
from typing import Any

from benchmarks.engines import device_parser, driver, tiny_engine
from benchmarks.targets import report
from tests.support import offline
from tests.support.models import random_prompts

LENGTHS = 2048, 10240, 20480
WIDTHS = {"hidden_size": 576, "intermediate_size": 1536}
WIDTHS |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def _start_over(worker: Any) -> int:
    from ascend_overlay.devices.selection import current_device

    ctypes.CDLL(None).malloc_trim(0)  # so that memory which is freed does not count
    held = current_device().memory().held
    current_device().reset_peak_memory()
    return held


def _peak(worker: Any) -> int:
    from ascend_overlay.devices.selection import current_device

    memory = current_device().memory()
    return memory.held + memory.transient


def main() -> None:
    device, most = device_parser(__doc__).parse_args().device, LENGTHS[-1] + 1
    options = {"max_model_len": most, "max_num_batched_tokens": most}
    used = []
    with driver(device) as call, tiny_engine(call, "long", WIDTHS, **options):
        for length in LENGTHS:
            before = call(offline.in_worker, _start_over)
            call(offline.generate, random_prompts([length], seed=length), 1)
            used.append(call(offline.in_worker, _peak) - before)
    text = ", ".join(f"{x / 2**20:.0f} MiB at {n}" for x, n in zip(used, LENGTHS, strict=True))
    growth = used[-1] / used[0]
    target = "linear, so at most 10 times"
    report("memory of a prefill", f"{text}; {growth:.1f} times", target, growth <= 10)


if __name__ == "__main__":
    # Under its own name, so that the workers can find its functions.
    from benchmarks import long_prefill

    long_prefill.main()
