"""Refuses, by name, the flags and models with which adapters cannot be served."""

from typing import TYPE_CHECKING

from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs


def check_lora_flags(arguments: "EngineArgs") -> None:
    """Refuse the flags that do not go with --enable-lora."""
    names = "fully_sharded_loras", "enable_lora_embedding_modules", "enable_tower_connector_lora"
    conflicts = {f"--{x.replace('_', '-')}": getattr(arguments, x, False) for x in names}
    targets = {name.rpartition(".")[2] for name in arguments.lora_target_modules or ()}
    for name in "embed_tokens", "experts", "lm_head":
        conflicts[f"{name} in --lora-target-modules"] = name in targets
    _refuse(conflicts)


def check_lora(config: "VllmConfig") -> None:
    """Refuse a model that cannot take adapters, with every reason."""
    lora, model = config.lora_config, config.model_config
    text = model.hf_text_config
    dtypes = {str(x).removeprefix("torch.") for x in (lora.lora_dtype, model.dtype)}
    conflicts = {
        "a --lora-dtype that is not the model's": len(dtypes - {"auto", "None"}) > 1,
        # vLLM holds k_proj twice there, and would give its adapter to the keys alone.
        "a model whose keys are also its values": getattr(text, "attention_k_eq_v", False),
    }
    _refuse(conflicts)


def _refuse(conflicts: dict[str, bool]) -> None:
    if used := [name for name, is_used in conflicts.items() if is_used]:
        raise OverlayError(
            f"--enable-lora is not supported yet with {' or '.join(used)}. Start without one of "
            "them, or merge the adapter into the model."
        )
