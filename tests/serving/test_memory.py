"""The cache's size in a running engine, and its blocks."""

import pytest

from ascend_overlay.errors import OverlayError
from tests.support import harness, offline
from tests.support.models import random_prompts

MIB = 2**20
CARD = 4096 * MIB


def _cache_bytes(driver, model, **options):
    with harness.load(driver, model, max_model_len=512, **options) as call:
        return call(offline.in_worker, offline.cache_facts)["bytes"]


def test_the_host_cache_is_a_few_gigabytes_by_default(driver, checkpoint):
    assert _cache_bytes(driver("cpu"), checkpoint("qwen3")) == 4096 * MIB


def test_an_explicit_size_is_honoured(driver, checkpoint):
    assert (
        _cache_bytes(driver("cpu"), checkpoint("qwen3"), kv_cache_memory_bytes=MIB * 8) == MIB * 8
    )


def test_the_largest_step_stays_within_utilization_and_leaves_the_reserve(driver, checkpoint):
    # Without the fixed masks, attention takes more memory than all the rest of this model.
    missing = "_npu_flash_attention_v3,_npu_paged_attention_splitfuse_v2"
    older = driver("sim-310p", ASCEND_OVERLAY_SIM_MISSING_OPS=missing)
    options = {"max_model_len": 8192, "max_num_batched_tokens": 2048}
    with harness.load(older, checkpoint("long"), gpu_memory_utilization=0.2, **options) as call:
        call(offline.in_worker, offline.take_counters)
        call(offline.generate, random_prompts([8191], seed=0), 1, prompt_logprobs=0)
        peak = call(offline.in_worker, offline.take_counters)["peak_memory"]
    allowed = (0.2 - 0.1) * CARD
    assert 0.9 * allowed < peak <= allowed


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpu_memory_utilization": 0.05}, "No memory is left for the KV cache"),
        ({"kv_cache_memory_bytes": 2 * CARD}, "--kv-cache-memory-bytes asks for 8.00 GiB"),
        ({"num_gpu_blocks_override": 10**5}, "Lower or drop --num-gpu-blocks-override"),
        (
            {"kv_cache_memory_bytes": 2**20, "max_model_len": 4096},
            "Lower --max-model-len.*maximum model length is 384",
        ),
        ({"hf_overrides": {"vocab_size": 2**25}, "load_format": "dummy"}, "weights do not fit"),
    ],
)
def test_a_workers_refusal_reaches_the_caller(driver, checkpoint, options, expected):
    with pytest.raises(OverlayError, match=expected):
        driver("sim-310p")(
            offline.start, str(checkpoint("qwen3")), **{"max_model_len": 64} | options
        )


@pytest.mark.parametrize("device", ["cpu", "sim-310p"])
def test_a_block_copy_reaches_k_and_v_of_every_layer(driver, checkpoint, device):
    options = {"block_size": 16, "num_gpu_blocks_override": 8, "max_model_len": 64}
    with harness.load(driver(device), checkpoint("qwen3"), **options) as call:
        assert call(offline.in_worker, _copy_block_2_to_5) == [[0, 1, 2, 3, 4, 2, 6, 7]] * 4


def _copy_block_2_to_5(worker):
    import torch
    from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
    from vllm.v1.core.sched.output import SchedulerOutput

    layers = worker.compilation_config.static_forward_context.values()
    tensors = [tensor for layer in layers for tensor in layer.kv_cache]
    with torch.inference_mode():
        for tensor in tensors:
            numbers = torch.arange(8, dtype=tensor.dtype).view(8, *[1] * (tensor.dim() - 1))
            tensor.copy_(numbers.expand_as(tensor))
    step = SchedulerOutput.make_empty()
    step.kv_cache_block_copies = [KVCacheBlockCopy(2, 5)]
    worker.execute_model(step)
    return [tensor.cpu().flatten(1).float().mean(1).tolist() for tensor in tensors]
