"""Says, when start-up runs out of memory, what was needed and which flags would fit."""

import gc
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from ascend_overlay.devices.interface import Device, Memory
from ascend_overlay.errors import OverlayError
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.memory import ASK_PLAN, CacheRoom, describe_others, gib

_WEIGHTS_SHARE = 0.8  # of a device, so that the rest holds a step and some cache
_CARDS_IN_HOST = 8
_FEWEST_TOKENS = 64  # in a step that is worth advising
_FLOATS = ("F64", "F32", "F16", "BF16")  # as safetensors names them
_VLLM_SIZES = re.compile(r"([\d.]+) GiB KV cache is needed.*memory \(([\d.]+) GiB\)")
_VLLM_LENGTH = re.compile(r"maximum model length is (\d+)")
_VLLM_ROUNDING = 2**30 // 100


class StepSize(NamedTuple):
    tokens: int
    requests: int

    def halved(self) -> "StepSize":
        tokens = max(self.tokens // 2, 1)
        return StepSize(tokens, min(self.requests, tokens))


class SmallCacheError(OverlayError):
    """Carries vLLM's finding that the cache cannot hold one request of --max-model-len."""


def weights_error(
    config: VllmConfig, device: Device, memory: Memory, weight_bytes: int
) -> OverlayError:
    """Describe a load that ran out of memory. `weight_bytes` is of all workers, or 0 if unknown."""
    parallel, room = config.parallel_config, memory.free + memory.held
    # A dense model's engines each hold all of it.
    sharing = parallel.world_size_across_dp if config.model_config.is_moe else parallel.world_size
    needed, others = weight_bytes // sharing, describe_others(device, memory)
    found = f"The model's weights do not fit in the {device.name}'s {gib(memory.total)}."
    if needed > room:
        found += f" They take about {gib(needed)} on each worker, which has {gib(room)}."
    else:  # some layers are held on every worker, or widened, or held twice while laid out
        found += f" Loading them takes more than the {gib(room)} that a worker has."
    if others and room < needed < _WEIGHTS_SHARE * memory.total:
        return _error(found, others, "The weights fit without them.")
    count = max(math.ceil(weight_bytes / (_WEIGHTS_SHARE * memory.total)), sharing + 1)
    advice = f"Try {_parallel_flags(config, count, sharing)}, or a smaller or quantized checkpoint."
    return _error(found, others, advice)


def checkpoint_bytes(model: ModelConfig) -> int:
    """Return about how much all weights take once loaded, or 0 if the files do not tell."""
    total = 0
    with suppress(Exception):  # nothing here may hide the lack of memory
        headers = get_safetensors_params_metadata(model.model, revision=model.revision)
        headers.pop("__metadata__", None)
        for each in headers.values():
            start, end = each["data_offsets"]
            is_cast = each["dtype"] in _FLOATS
            total += math.prod(each["shape"]) * model.dtype.itemsize if is_cast else end - start
    return total


def _parallel_flags(config: VllmConfig, count: int, sharing: int) -> str:
    """Return the flags that spread the weights over at least `count` devices."""
    per_engine = cdiv(count, sharing // config.parallel_config.world_size)
    heads = config.model_config.model_arch_config.total_num_attention_heads
    sizes = [n for n in (1, 2, 4, _CARDS_IN_HOST) if heads % n == 0]
    tensor = next((n for n in sizes if n >= per_engine), sizes[-1])
    stages = cdiv(per_engine, tensor)
    flags = f"--tensor-parallel-size {tensor}"
    if stages > 1 or config.parallel_config.pipeline_parallel_size > 1:
        flags += f" --pipeline-parallel-size {stages}"
    return flags


def largest_that_fits(step: StepSize, fits: Callable[[StepSize], bool]) -> StepSize | None:
    """Halve a step that was too large until it `fits`."""
    while (step := step.halved()).tokens >= _FEWEST_TOKENS:
        gc.collect()  # the last try's tensors
        with suppress(Exception):  # nothing here may hide the lack of memory
            if fits(step):
                return step
    return None


def step_error(
    config: VllmConfig, device: Device, memory: Memory, step: StepSize, fitting: StepSize | None
) -> OverlayError:
    """Describe a step of start-up that ran out of memory, beside the model that `memory` holds."""
    found = (
        f"The largest step does not fit in the {device.name}'s {gib(memory.total)}. With "
        f"{step.tokens} tokens of {step.requests} requests it needs more than the "
        f"{gib(memory.free)} that is free beside the model's {gib(memory.held)}."
    )
    smaller = fitting or StepSize(step.halved().tokens, cdiv(step.halved().requests, 2))
    flags = f"--max-num-batched-tokens {smaller.tokens} --max-num-seqs {smaller.requests}"
    if not config.scheduler_config.enable_chunked_prefill:  # so that a step holds a whole prompt
        flags += f" --max-model-len {min(smaller.tokens, config.model_config.max_model_len)}"
    advice = f"Try {flags}, or a larger --tensor-parallel-size."
    if fitting:
        advice = f"A step was seen to fit with {flags}."
    return _error(found, describe_others(device, memory), advice)


def late_error(device: Device, room: CacheRoom) -> OverlayError:
    """Describe running out of memory once the cache has its size, which profiling had allowed."""
    memory = room.memory
    found = (
        f"The {device.name}'s {gib(memory.total)} ran out after the KV cache was given "
        f"{gib(room.budget)}, beside the model's {gib(memory.held)} and a step that was measured "
        f"at {gib(memory.transient)}."
    )
    smaller = max(room.budget - memory.total // 10, room.budget // 2)
    advice = f"Make the cache smaller: try --kv-cache-memory-bytes {smaller}."
    return _error(found, describe_others(device, device.memory()), advice)


def small_cache_error(
    config: VllmConfig, device: Device, rooms: Sequence[CacheRoom], finding: str
) -> OverlayError:
    """Turn vLLM's `finding` into flags that fit, given each worker's room."""
    found = f"The KV cache is too small for --max-model-len {config.model_config.max_model_len}."
    advice = "Lower --max-model-len, or set it to auto."
    if length := _VLLM_LENGTH.search(finding):
        advice = (
            f"Lower --max-model-len, or set it to auto: with this cache, the {length[0]} tokens."
        )
    if not (sizes := _VLLM_SIZES.search(finding)):  # there is not one block
        least = min(room.budget for room in rooms)
        return _error(found, f"Its {gib(least)} hold no block. Give it more memory.")
    needed, usable = (float(size) * 2**30 for size in sizes.groups())
    found += f" One request of that length needs {gib(needed)}, and the cache has {gib(usable)}."
    more = _ask_for_more(config, device, rooms, int(needed - usable) + _VLLM_ROUNDING)
    tightest = min(rooms, key=lambda room: room.memory.free)
    return _error(found, advice, more, describe_others(device, tightest.memory))


def _ask_for_more(
    config: VllmConfig, device: Device, rooms: Sequence[CacheRoom], lacking: int
) -> str:
    """Return the advice by which every worker's cache grows by `lacking` bytes."""
    cache = config.cache_config
    if cache.num_gpu_blocks_override:
        return "Or raise or drop --num-gpu-blocks-override."
    if cache.kv_cache_memory_bytes:
        wanted = cache.kv_cache_memory_bytes + lacking
        if all(wanted <= room.most() for room in rooms):
            return f"The whole length fits with --kv-cache-memory-bytes {wanted}."
    else:
        shares = [room.utilization_for(device, room.budget + lacking) for room in rooms]
        if all(shares):
            return f"The whole length fits with --gpu-memory-utilization {max(shares):.2f}."
    return "No memory flag gives it that much, but a larger --tensor-parallel-size may."


def _error(*sentences: str) -> OverlayError:
    return OverlayError(" ".join(filter(None, (*sentences, ASK_PLAN))))
