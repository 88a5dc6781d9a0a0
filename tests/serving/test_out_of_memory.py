"""A start-up that runs out of memory names flags, and with those flags the model starts."""

import os
import re
from unittest import mock

import pytest
from safetensors.torch import load_file

from ascend_overlay.errors import OverlayError
from tests.support import harness, offline
from tests.support.models import tiny_config

GIB = 2**30
SMALL_CARD = {"ASCEND_OVERLAY_SIM_MEMORY_GIB": "0.25"}


def _refusal(driver, model, **options):
    with pytest.raises(OverlayError) as refused:
        driver(offline.start, str(model), enforce_eager=True, **options)
    assert "`ascend-overlay plan`" in str(refused.value)
    return str(refused.value)


def _assert_starts(driver, model, **options):
    with harness.load(driver, model, enforce_eager=True, **options) as call:
        assert len(call(offline.generate, [[20, 21]], 2)[0].tokens) == 2


def test_a_step_that_is_too_large_gets_one_that_fits(driver, checkpoint):
    small, model = driver("sim-310p", **SMALL_CARD), checkpoint("qwen3")
    wide = {"hf_overrides": {"intermediate_size": 2**14}, "load_format": "dummy"}
    message = _refusal(small, model, max_model_len=512, max_num_batched_tokens=4096, **wide)
    assert "With 4096 tokens of 16 requests it needs more than" in message
    flags = re.search(r"seen to fit with --max-num-batched-tokens (\d+) --max-num-seqs 16", message)
    _assert_starts(small, model, max_model_len=512, max_num_batched_tokens=int(flags[1]), **wide)


def test_a_cache_that_is_too_small_gets_a_length_and_a_utilization(driver, checkpoint):
    small, model = driver("sim-310p", **SMALL_CARD), checkpoint("long")
    options = {"max_model_len": 2**17, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    message = _refusal(small, model, gpu_memory_utilization=0.35, **options)
    assert "One request of that length needs 0.06 GiB" in message
    length = int(re.search(r"maximum model length is (\d+)", message)[1])
    share = float(re.search(r"fits with --gpu-memory-utilization ([\d.]+\d)", message)[1])
    _assert_starts(small, model, gpu_memory_utilization=share, **options)
    _assert_starts(small, model, gpu_memory_utilization=0.35, **options | {"max_model_len": length})


def test_an_encoder_is_not_profiled_and_still_gets_its_kernels_and_advice(driver, checkpoint):
    advice = r"step does not fit.*Try --max-num-batched-tokens \d+"
    with pytest.raises(OverlayError, match=advice), driver("sim-310p").borrow() as call:
        call(_start_with_a_full_card, str(checkpoint("bert-embed")))


def _start_with_a_full_card(model):
    import torch

    from ascend_overlay.runner import worker

    with (
        mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        mock.patch.object(worker, "warmup_kernels", side_effect=torch.OutOfMemoryError),
        mock.patch.object(worker.logger, "info") as info,
        pytest.raises(OverlayError) as refused,
    ):
        offline.start(model)
    assert [call for call in info.call_args_list if call.args[0].startswith("Kernels confirmed")]
    raise refused.value


@pytest.mark.parametrize(
    ("weights", "free", "expected"),
    [
        (60, 32, r"about 60\.00 GiB on each worker, which has 32\.00 GiB\. Try \S+ 4, or"),
        (600, 32, r"Try --tensor-parallel-size 8 --pipeline-parallel-size 3,"),
        (20, 12, r"hold 20\.00 GiB of the card: `npu-smi info`.*The weights fit without them"),
        (0, 32, r"takes more than the 32\.00 GiB that a worker has\. Try \S+ 2, or"),
    ],
)
def test_weights_that_are_too_large_get_a_parallel_size(driver, tmp_path, weights, free, expected):
    sizes = {"num_attention_heads": 8, "architectures": ["Qwen3ForCausalLM"]}
    tiny_config("qwen3", **sizes).save_pretrained(tmp_path)
    assert re.search(expected, driver("sim-310p")(_describe_weights, tmp_path, weights, free))


def _describe_weights(folder, weights, free):
    from vllm import EngineArgs

    from ascend_overlay.devices.interface import Memory
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.runner.out_of_memory import weights_error

    config = EngineArgs(str(folder), skip_tokenizer_init=True).create_engine_config()
    memory = Memory(32 * GIB, (free - 2) * GIB, 2 * GIB, 0)
    return str(weights_error(config, current_device(), memory, weights * GIB))


def test_the_weights_size_is_the_checkpoints_in_the_served_dtype(driver, checkpoint):
    model = checkpoint("qwen3")
    count = sum(x.numel() for x in load_file(model / "model.safetensors").values())
    assert driver("sim-310p")(_checkpoint_bytes, str(model)) == [2 * count, 4 * count]


def _checkpoint_bytes(model):
    from vllm.config import ModelConfig

    from ascend_overlay.runner.out_of_memory import checkpoint_bytes

    models = (ModelConfig(model, skip_tokenizer_init=True, dtype=x) for x in ("half", "float32"))
    return [checkpoint_bytes(each) for each in models]
