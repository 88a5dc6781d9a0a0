"""Refuses, by name, the models and flags that the overlay cannot serve correctly yet."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")

# Fields of vLLM's EngineArgs that must be unset, at most 1, or one of the given values.
_SWITCHES = (
    "async_scheduling",
    "cpu_offload_gb",
    "ec_transfer_config",
    "enable_batch_sharded_sampling",
    "enable_cumem_allocator",
    "enable_dbo",
    "enable_elastic_ep",
    "enable_eplb",
    "enable_expert_parallel",
    "enable_extensible_kv_cache",
    "enable_fault_tolerance",
    "enable_lora",
    "enable_prompt_embeds",
    "enable_return_routed_experts",
    "enable_sleep_mode",
    "kv_offloading_size",
    "kv_transfer_config",
    "logits_processors",
    "offload_group_size",
    "prefix_match_unit",
    "quantization",
    "quantization_config",
    "spec_method",
    "spec_model",
    "speculative_config",
    "weight_transfer_config",
)
_SIZES = (
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "ubatch_size",
)
_CHOICES = {
    "convert": ("auto", "none"),
    "distributed_executor_backend": (None, "uni", "mp", "ray"),
    "kv_cache_dtype": ("auto",),
    "runner": ("auto", "generate"),
}


def check_model(name: str, hf_config: Any) -> None:
    architectures = hf_config.architectures or [hf_config.model_type]
    if not set(architectures) <= set(ARCHITECTURES):
        raise OverlayError(
            f"{name} is a {', '.join(architectures)}, which is not supported yet. "
            f"Serve one of these: {', '.join(ARCHITECTURES)}."
        )
    if quantization := getattr(hf_config, "quantization_config", None):
        refuse_quantization(quantization.get("quant_method", "of an unnamed method"))
    if (Path(name) / "quant_model_description.json").is_file():
        refuse_quantization("ModelSlim")


def check_dtype(dtype: torch.dtype, device: Device) -> None:
    if dtype not in device.dtypes:
        usable = " or ".join(_short(each) for each in device.dtypes)
        raise OverlayError(
            f"The {device.name} cannot compute in {_short(dtype)}. Leave --dtype out, or use "
            f"{usable}; the checkpoint is converted as it loads."
        )


def refuse_quantization(method: str) -> NoReturn:
    raise OverlayError(
        f"Quantization ({method}) is not supported yet. Serve an unquantized checkpoint."
    )


def check_configuration(config: "VllmConfig", device: Device) -> None:
    from vllm import envs

    model = config.model_config
    check_model(model.model, model.hf_config)
    check_dtype(model.dtype, device)
    check_dtype(model.head_dtype, device)
    if (window := model.get_sliding_window()) is not None:
        raise OverlayError(
            f"Sliding-window attention ({window} tokens) is not supported yet. Add "
            "--disable-sliding-window, which limits the context to the window."
        )
    # These can come from the environment, or from the model, where `check_flags` does not look.
    _refuse_used(
        {
            f"--runner {model.runner_type}": model.runner_type != "generate",
            "--attention-backend": config.attention_config.backend,
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
    )


def check_flags(arguments: Any) -> None:
    """On vLLM's EngineArgs."""
    used = {name: getattr(arguments, name) for name in _SWITCHES}
    used |= {name: getattr(arguments, name) > 1 for name in _SIZES}
    for name, supported in _CHOICES.items():
        used[f"{name} {getattr(arguments, name)}"] = getattr(arguments, name) not in supported
    _refuse_used({f"--{name.replace('_', '-')}": value for name, value in used.items()})


def _refuse_used(flags: dict[str, Any]) -> None:
    if used := [flag for flag, value in flags.items() if value]:
        pronoun = "it" if len(used) == 1 else "them"
        raise OverlayError(f"Not supported yet: {', '.join(used)}. Start without {pronoun}.")


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
