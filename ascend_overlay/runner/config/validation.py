"""Checks a model, and the flags that depend on it, for what the overlay cannot serve yet."""

from typing import TYPE_CHECKING

import torch

from ascend_overlay.blockers import Blocker, Blockers, unsupported
from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.lora.config import check_lora
from ascend_overlay.runner.models.deepseek_v4.config import (
    check_checkpoint,
    check_deepseek_v4,
    is_deepseek_v4,
)
from ascend_overlay.weights import methods
from ascend_overlay.weights.hub import is_export

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig, VllmConfig

RUNNERS = ("auto", "generate", "pooling")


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


def check_configuration(config: "VllmConfig", device: Device, found: Blockers) -> None:
    """Add what blocks the resolved config, and the flags alone do not show."""
    model = config.model_config
    with found.about(model.model):
        check_model(model.model, model.revision, model.hf_config, device)
    with found.about("--dtype", {"--dtype": None}):
        check_dtype(model.dtype, device)
    if model.runner_type == "generate":  # a pooler runs on the host
        with found.about("head_dtype"):
            check_dtype(model.head_dtype, device)
        if model.max_model_len < 2:
            flag = "--max-model-len"
            found.append(Blocker(flag, f"{flag} 1 leaves no room for an answer.", "Raise it."))
    if is_deepseek_v4(model):
        check_deepseek_v4(config, found)
    with found.about(model.model):
        check_indexer(model.model, model.hf_text_config, model.use_mla, device)
    with found.about(model.model):
        _check_mla(model)
    with found.about(model.model):
        _check_two_way_images(config)
    with found.about("--enable-prompt-embeds", {"--enable-prompt-embeds": None}):
        _check_prompt_embeds(model)
    if config.lora_config:
        with found.about("--enable-lora"):
            check_lora(config)
    if config.speculative_config:
        from ascend_overlay.runner.spec_decode.config import check_speculation

        check_speculation(config, device, found)
    if config.kv_transfer_config:
        from ascend_overlay.connectors.config import check_model_for_connectors

        with found.about("--kv-transfer-config"):
            check_model_for_connectors(config)
    if config.cache_config.prefix_match_unit and not model.is_hybrid:
        flag = "--prefix-match-unit"
        why = f"{flag} is for models with recurrent layers."
        found.append(Blocker(flag, why, "Leave it out.", {flag: None}))
    if model.runner_type not in RUNNERS:  # which can come from the model
        found.append(unsupported("--runner", model.runner_type))


def _check_mla(model: "ModelConfig") -> None:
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


def check_indexer(name: str, text: "PretrainedConfig", use_mla: bool, device: Device) -> None:
    """Check that a sparse MLA model has the latent cache."""
    if hasattr(text, "index_topk") and not use_mla:
        cause = (
            "VLLM_MLA_DISABLE switches off"
            if device.has_latent_cache
            else f"the {device.name} lacks"
        )
        raise OverlayError(
            f"Sparse MLA needs the compressed cache, which {cause}. Serve {name} on an A2 "
            "or A3 or on the host, with that variable unset."
        )


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
