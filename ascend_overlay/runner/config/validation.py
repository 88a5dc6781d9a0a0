"""Raises a start-up error that names any model or flag that the overlay cannot serve yet."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.selection import current_device
from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.runner.lora.config import check_lora
from ascend_overlay.runner.models.deepseek_v4.config import (
    check_checkpoint,
    check_deepseek_v4,
    is_deepseek_v4,
)
from ascend_overlay.settings import EXCHANGE
from ascend_overlay.weights import methods
from ascend_overlay.weights.hub import is_export

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

# Fields of vLLM's EngineArgs that must be unset, at most 1, or one of the given values.
_SWITCHES = (
    "checkpoint_prepare_on_startup",
    "cpu_offload_gb",
    "ec_transfer_config",
    "enable_batch_sharded_sampling",
    "enable_cumem_allocator",
    "enable_dbo",
    "enable_elastic_ep",
    "enable_eplb",
    "enable_extensible_kv_cache",
    "enable_fault_tolerance",
    "enable_nccl_comm_suspend",
    "enable_return_routed_experts",
    "kv_offloading_size",
    "kv_sharing_fast_prefill",
    "offload_group_size",
    "quantization_config",
    "sleep_mode_offload_cudagraph",
    "use_replayssm",
    "video_pruning_rate",
    "weight_transfer_config",
)
_SIZES = (
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "ubatch_size",
)
_CHOICES = {
    "distributed_executor_backend": (None, "uni", "mp", "ray"),
    "kv_cache_dtype": ("auto",),
    "quantization": (None, *methods.FLAG_VALUES),
    "runner": ("auto", "generate", "pooling"),
    "sleep_mode_backend": ("cumem",),  # the default, which the overlay's own way replaces
}


def check_model(
    name: str, revision: str | None, hf_config: "PretrainedConfig", device: Device
) -> None:
    """Check that the device can serve a model's dtypes and quantization."""
    from vllm.config.model import _is_valid_dtype

    architectures = hf_config.architectures or [hf_config.model_type]
    if not any(_is_valid_dtype(hf_config.model_type, dtype) for dtype in device.dtypes):
        raise OverlayError(
            f"{name} is a {architectures[0]}, which vLLM bars from float16 as it overflows there, "
            f"and the {device.name} has nothing wider. Serve it on an A2 or A3, or on the host."
        )
    if not getattr(hf_config, "is_causal", True):
        raise OverlayError(
            f"{name} is a decoder that attends both ways (is_causal is false), which is not "
            "supported yet. Serve another model."
        )
    if hf_config.model_type == "deepseek_v4":
        check_checkpoint(name, hf_config, device)
    if quantization := getattr(hf_config, "quantization_config", None):
        # Older ModelSlim checkpoints have settings there that name no method.
        if not methods.stored_method(quantization) and not is_export(name, revision, quantization):
            methods.check_method("of an unnamed method")
        methods.read_settings(quantization)


def check_dtype(dtype: torch.dtype, device: Device) -> None:
    """Check that the device can compute in this dtype."""
    if dtype not in device.dtypes:
        usable = " or ".join(_short(each) for each in device.dtypes)
        raise OverlayError(
            f"The {device.name} cannot compute in {_short(dtype)}. Leave --dtype out, or use "
            f"{usable}; the checkpoint is converted as it loads."
        )


def check_configuration(config: "VllmConfig", device: Device) -> None:
    """Check the resolved config, for what the flags alone do not show."""
    from vllm import envs

    from ascend_overlay.runner.profiler import check_profiler_config

    model = config.model_config
    check_model(model.model, model.revision, model.hf_config, device)
    check_dtype(model.dtype, device)
    if model.runner_type == "generate":  # a pooler runs on the host
        check_dtype(model.head_dtype, device)
    _check_experts(config, device)
    if is_deepseek_v4(model):
        check_deepseek_v4(config)
    _check_indexer(model, device)
    _check_two_way_images(config)
    _check_prompt_embeds(model)
    check_profiler_config(config.profiler_config, device)
    if config.lora_config:
        check_lora(config)
    if config.speculative_config:
        from ascend_overlay.runner.spec_decode.config import check_speculation

        check_speculation(config, device)
    if config.kv_transfer_config:
        from ascend_overlay.connectors.config import check_model_for_connectors

        check_model_for_connectors(config)
    is_like_v3 = hasattr(model.hf_text_config, "qk_nope_head_dim")
    if model.is_deepseek_mla and not is_like_v3 and not is_deepseek_v4(model):
        raise OverlayError(
            f"{model.model} compresses its cache in another way than DeepSeek-V3 does (it has no "
            "qk_nope_head_dim), which is not supported yet. Serve another model."
        )
    if model.use_mla and model.using_transformers_backend():
        raise OverlayError(
            "--model-impl transformers cannot serve MLA layers yet, and vLLM takes it for a model "
            "that it has no code for. Leave the flag out, or serve another model."
        )
    if config.cache_config.prefix_match_unit and not model.is_hybrid:
        raise OverlayError("--prefix-match-unit is for models with recurrent layers. Leave it out.")
    # These can come from the environment, or from the model, where `check_flags` does not look.
    _refuse_used(
        {
            f"--runner {model.runner_type}": model.runner_type not in _CHOICES["runner"],
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
    )


def _check_experts(config: "VllmConfig", device: Device) -> None:
    parallel = config.parallel_config
    if parallel.enable_expert_parallel and not device.has_expert_parallelism:
        raise OverlayError(
            f"The {device.name} cannot take --enable-expert-parallel. Start without it: "
            "--tensor-parallel-size alone splits every expert."
        )


def _check_two_way_images(config: "VllmConfig") -> None:
    """Check that each layer gets each image whole, if an image's tokens attend both ways."""
    flags = {
        "--pipeline-parallel-size": config.parallel_config.pipeline_parallel_size > 1,
        "--long-prefill-token-threshold": config.scheduler_config.long_prefill_token_threshold,
    }
    used = [flag for flag, value in flags.items() if value]
    if used and config.model_config.is_mm_prefix_lm and config.scheduler_config.is_multimodal_model:
        raise OverlayError(
            f"The tokens of this model's images attend both ways, which is not supported yet with "
            f"{' or '.join(used)}. Start without that, or with --language-model-only."
        )


def _check_prompt_embeds(model: "ModelConfig") -> None:
    needs_ids = getattr(model.hf_text_config, "hidden_size_per_layer_input", None)
    if model.enable_prompt_embeds and (needs_ids or model.runner_type != "generate"):
        kind = "whose layers have embeddings of their own" if needs_ids else "that pools"
        raise OverlayError(
            f"--enable-prompt-embeds is not supported yet for a model {kind}. Start without it."
        )


def _check_indexer(model: "ModelConfig", device: Device) -> None:
    """Check that a sparse MLA model has the latent cache."""
    if hasattr(model.hf_text_config, "index_topk") and not model.use_mla:
        cause = (
            "VLLM_MLA_DISABLE switches off"
            if device.has_latent_cache
            else f"the {device.name} lacks"
        )
        raise OverlayError(
            f"Sparse MLA needs the compressed cache, which {cause}. Serve {model.model} on an A2 "
            "or A3 or on the host, with that variable unset."
        )


def check_flags(arguments: "EngineArgs") -> None:
    """Check the engine's arguments before vLLM resolves them, and warn of ignored ones."""
    used = {name: getattr(arguments, name) for name in _SWITCHES}
    used |= {name: getattr(arguments, name) > 1 for name in _SIZES}
    # Not from the resolved config, where Gemma 4 has named one that the platform ignores.
    used["attention_backend"] = arguments.attention_backend or arguments.attention_config.backend
    for name, supported in _CHOICES.items():
        used[f"{name} {getattr(arguments, name)}"] = getattr(arguments, name) not in supported
    _refuse_used({f"--{name.replace('_', '-')}": value for name, value in used.items()})
    if str(arguments.compilation_config.cudagraph_mode) == "NONE":
        arguments.enforce_eager = True  # the mode itself is always NONE from here on
    if arguments.async_scheduling is None and current_device().is_host:
        # The host has run a step when its launch returns, so tokens would only come a step later.
        arguments.async_scheduling = False
    for warning in _ignored_settings(arguments):
        logger.warning("%s", warning)


def _ignored_settings(arguments: "EngineArgs") -> Iterator[str]:
    """Yield a warning for each setting that is ignored, and adjust the arguments to match."""
    for name in arguments.additional_config or ():
        if name != PLUGIN_NAME:
            yield f"--additional-config: {name} is ignored, as the overlay has no such setting."
    if arguments.speculative_config or arguments.spec_method or arguments.spec_model:
        from ascend_overlay.runner.spec_decode.config import check_arguments

        yield from check_arguments(arguments)
    if arguments.all2all_backend != (default := type(arguments).all2all_backend):
        yield (
            f"--all2all-backend {arguments.all2all_backend} is ignored, as the overlay exchanges "
            f"tokens itself. {EXCHANGE} chooses how."
        )
        arguments.all2all_backend = default
    if arguments.kv_transfer_config:
        from ascend_overlay.connectors.config import check_connectors

        yield from check_connectors(arguments, current_device())


def _refuse_used(flags: dict[str, object]) -> None:
    """Raise a start-up error that lists the flags whose value is true, if there are any."""
    if used := [flag for flag, value in flags.items() if value]:
        pronoun = "it" if len(used) == 1 else "them"
        raise OverlayError(f"Not supported yet: {', '.join(used)}. Start without {pronoun}.")


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
