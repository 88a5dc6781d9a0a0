"""Provides the helpers that several probes share."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from ascend_overlay.errors import OverlayError
from ascend_overlay.patches.cache_probing import attention_group
from ascend_overlay.patching.record import Evidence


class RefusingExecutor:
    """Stops an engine's start-up from inside its own process."""

    REASON = "the probe's executor refuses to start"

    def __init__(self, config: object) -> None:
        raise OverlayError(self.REASON)


def loads_torch_npu(subject: str, code: str, autoload: bool) -> Evidence:
    """Report whether `code` begins to load torch_npu, in a new process."""
    loading = 17  # the status with which it stops there: what would follow may abort
    watch = (
        "import os, sys; sys.addaudithook(lambda event, details: event == 'exec' and "
        f"'/torch_npu/' in getattr(details[0], 'co_filename', '') and os._exit({loading})); "
    )
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(autoload))}
    command = [sys.executable, "-c", watch + code]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if ended.returncode not in (0, loading):
        raise RuntimeError(f"{subject} ends with status {ended.returncode}: {ended.stderr[-300:]}")
    found = "loads torch_npu" if ended.returncode else "leaves torch_npu alone"
    return Evidence(ended.returncode == loading, f"{subject} {found}")


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def reaches_rotary_kernel(call: Callable[[], object]) -> Evidence:
    """Report whether `call` rotates through the device's kernel or vLLM's pluggable operator."""
    from vllm import ir

    from ascend_overlay.runner.layers.model_kernels import forward_pass

    calls = []

    def kernel(query: Any, key: Any, *_: Any) -> tuple[Any, Any]:
        calls.append(True)
        return query, key

    def operator(positions: Any, query: Any, key: Any, *_: Any) -> tuple[Any, Any]:
        return kernel(query, key)

    with (
        forward_pass(lambda key: kernel),
        replaced(ir, "ops", SimpleNamespace(rotary_embedding=operator)),
    ):
        call()
    return Evidence(not calls, f"calls that reached a pluggable rotary kernel: {len(calls)}")


def tiny_config(hf_config: Any = None, **model_options: Any) -> Any:
    """Return a VllmConfig on the host, by default for a one-layer Qwen3. No weights are read."""
    from transformers import Qwen3Config
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        hf_config = hf_config or Qwen3Config(architectures=["Qwen3ForCausalLM"], **sizes)
        hf_config.save_pretrained(folder)
        model = ModelConfig(
            folder, skip_tokenizer_init=True, dtype="float32", max_model_len=64, **model_options
        )
        config = VllmConfig(model_config=model, device_config=DeviceConfig("cpu"))
    config.scheduler_config.async_scheduling = False
    config.cache_config.kv_cache_layout = "LBNHC"
    config.cache_config.num_gpu_blocks = config.cache_config.num_gpu_blocks_override = 8
    return config


def tiny_cache_plan(config: Any) -> Any:
    from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups

    groups = [attention_group("layers.0.attn")]
    return get_kv_cache_config_from_groups(config, groups, config.cache_config.num_gpu_blocks)


def tiny_scheduler(is_async: bool = False, num_blocks: int = 8) -> Any:
    from vllm.v1.structured_output import StructuredOutputManager

    config = tiny_config()
    config.scheduler_config.async_scheduling = is_async
    config.cache_config.num_gpu_blocks = config.cache_config.num_gpu_blocks_override = num_blocks
    kind = config.scheduler_config.get_scheduler_cls()
    return kind(config, tiny_cache_plan(config), StructuredOutputManager(config), 16)


def scheduler_with_connector(**wishes: Any) -> Any:
    """Return a scheduler whose connector only has these attributes on its scheduler side."""
    scheduler = tiny_scheduler()
    side = SimpleNamespace(**wishes)
    scheduler.connector = SimpleNamespace(scheduler=side, build_connector_meta=lambda step: None)
    return scheduler
