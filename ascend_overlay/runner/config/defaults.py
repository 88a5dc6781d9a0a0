"""Fits vLLM's configuration to the device. Runs in the front end, before any worker starts."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch

from ascend_overlay.activation import active_overlay
from ascend_overlay.blockers import Blocker, Blockers, Refusal, all_at_once
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.shapes import AttentionShape
from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.runner.config import validation
from ascend_overlay.runner.config.data_parallel import configure_engines
from ascend_overlay.runner.config.modelslim import use_modelslim_loader
from ascend_overlay.runner.distributed.placement import prepare_placement
from ascend_overlay.runner.models.deepseek_v4.config import (
    DEFAULT_BLOCK_SIZE,
    is_deepseek_v4,
    keep_block_size,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# Each block id also has room for recurrent states, so small blocks would waste much memory.
_HYBRID_BLOCK_SIZE = 128


def run_eagerly(config: "VllmConfig") -> None:
    """Turn vLLM's compilation and graphs off, as the runner captures its own."""
    from vllm.config import CompilationMode, CUDAGraphMode

    compilation = config.compilation_config
    if compilation.mode not in (None, CompilationMode.NONE):
        logger.warning("The overlay compiles no model, and ignores the compilation mode.")
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.NONE  # until `configure` says what the runner does
    # vLLM would turn some of these on by default, and log them, though only a compiler runs them.
    passes = compilation.pass_config
    for name in (each.name for each in fields(passes)):
        if name.startswith(("fuse_", "enable_")):
            if getattr(passes, name):
                logger.warning("The overlay compiles no model, and ignores the pass %s.", name)
            setattr(passes, name, False)
    config.kernel_config.enable_flashinfer_autotune = False


def _state_graph_mode(config: "VllmConfig", device: Device) -> None:
    """Make the config that vLLM logs say which steps the runner will capture."""
    from vllm.config import CUDAGraphMode

    model = config.model_config
    if device.replays_graphs and not model.enforce_eager and model.runner_type != "pooling":
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def ir_op_priority() -> Any:
    """Put our kernel first for each of vLLM's operators that a patch has given one."""
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.ir.op import IrOp

    ours = (name for name, op in IrOp.registry.items() if PLUGIN_NAME in op.impls)
    priorities = {name: [PLUGIN_NAME, "native"] for name in ours}
    return IrOpPriorityConfig.with_default(["native"], **priorities)


def configure(config: "VllmConfig", device: Device) -> None:
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = "ascend_overlay.runner.worker.OverlayWorker"
    if config.model_config is None:  # vLLM builds such a configuration for its defaults
        return
    _state_graph_mode(config, device)
    if config.model_config.runner_type == "draft":  # a worker's copy, which shares the cache's part
        return
    with all_at_once() as found:
        _fit_to_device(config, device, found)
    for model in _models(config):
        set_nested_dtypes(model.hf_config, model.dtype)
    # This runs again in the engine's process, which must not replace the driver's word.
    config.additional_config.setdefault(PLUGIN_NAME, _identity(device))
    if is_deepseek_v4(config.model_config):
        keep_block_size(config)
    prepare_placement(config, device)


def _fit_to_device(config: "VllmConfig", device: Device, found: Blockers) -> None:
    model = config.model_config
    validation.check_configuration(config, device, found)
    if model.quantization:
        with found.about(model.model):
            use_modelslim_loader(config, device)
    configure_engines(config)
    if model.is_mm_prefix_lm and config.scheduler_config.is_multimodal_model:
        config.scheduler_config.disable_chunked_mm_input = True  # each token sees all of its image
    _choose_block_sizes(config, device)
    has_cache = model.attn_type not in ("encoder_only", "attention_free")
    if has_cache and not is_deepseek_v4(model):  # whose plain torch takes any size
        with found.about(model.model):
            device.check_attention(_attention_shape(config))
            _check_context_len(config, device)


def _models(config: "VllmConfig") -> list["ModelConfig"]:
    """Return the target, and its draft if there is one."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return [config.model_config, draft] if draft else [config.model_config]


def _choose_block_sizes(config: "VllmConfig", device: Device) -> None:
    cache = config.cache_config
    if not cache.user_specified_block_size and is_deepseek_v4(config.model_config):
        cache.block_size = DEFAULT_BLOCK_SIZE
    elif not cache.user_specified_block_size:
        cache.block_size = min(device.default_block_size(_head_size(x)) for x in _models(config))
        if config.model_config.is_hybrid and device.torch_type == "cpu":
            cache.block_size = _HYBRID_BLOCK_SIZE
    if config.model_config.is_hybrid and cache.enable_prefix_caching:
        cache.mamba_block_size = cache.block_size


def _check_context_len(config: "VllmConfig", device: Device) -> None:
    """Refuse a --max-model-len beyond the device's attention, or lower one that is `auto`."""
    model, shape = config.model_config, _attention_shape(config)
    limit = device.max_context_len(shape)
    if limit is None or model.max_model_len <= limit:
        return
    if model.original_max_model_len == -1:
        model.max_model_len = limit
        return
    advice, edits = f"Set --max-model-len to {limit} or less", {"--max-model-len": str(limit)}
    usual = shape._replace(block_size=device.default_block_size(shape.head_size))
    if model.max_model_len <= (device.max_context_len(usual) or 0):
        advice += f", or use --block-size {usual.block_size}"
        edits = {"--block-size": str(usual.block_size)}
    why = (
        f"The {device.name}'s attention takes {limit} tokens a request at --block-size "
        f"{shape.block_size}, and the model's length is {model.max_model_len}."
    )
    raise Refusal.of(Blocker("--max-model-len", why, f"{advice}.", edits))


def _attention_shape(config: "VllmConfig") -> AttentionShape:
    """Return the attention that the config tells of, so that a refusal comes before any worker."""
    model, parallel = config.model_config, config.parallel_config
    return AttentionShape(
        dtype=model.dtype,
        num_heads=model.get_num_attention_heads(parallel),
        num_kv_heads=model.get_num_kv_heads(parallel),
        head_size=_head_size(model),
        block_size=config.cache_config.block_size,
    )


def _head_size(model: "ModelConfig") -> int:
    text = model.hf_text_config
    return text.qk_nope_head_dim + text.qk_rope_head_dim if model.use_mla else model.get_head_size()


def set_nested_dtypes(hf_config: Any, dtype: torch.dtype) -> None:
    """Set every nested config's dtype, as transformers builds each sub-model in its own."""
    hf_config.dtype = dtype
    for name, nested in vars(hf_config).items():
        if hasattr(nested, "sub_configs"):
            if nested.dtype not in (None, dtype):
                logger.warning("Converting %s from %s to %s.", name, nested.dtype, dtype)
            set_nested_dtypes(nested, dtype)


def check_same_as_driver(config: "VllmConfig", device: Device) -> None:
    ours, drivers = _identity(device), config.additional_config.get(PLUGIN_NAME, {})
    differences = [
        f"{key} {value!r} here and {drivers.get(key)!r} there"
        for key, value in ours.items()
        if drivers.get(key) != value
    ]
    if differences:
        raise OverlayError(
            f"This worker differs from its driver: {'; '.join(differences)}. Give every process "
            "the same packages and the same ASCEND_OVERLAY variables."
        )


def _identity(device: Device) -> dict[str, str]:
    return active_overlay().identity() | {"device": device.name}
