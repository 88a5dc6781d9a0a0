"""Refuses, by name, the flags and models with which adapters cannot be served."""

from typing import TYPE_CHECKING

from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def check_lora(config: "VllmConfig") -> None:
    """Refuse a resolved config that has --enable-lora, with every reason."""
    lora, model = config.lora_config, config.model_config
    text = model.hf_text_config
    targets = {name.rpartition(".")[2] for name in lora.target_modules or ()}
    dtypes = {str(x).removeprefix("torch.") for x in (lora.lora_dtype, model.dtype)}
    conflicts = {
        "--fully-sharded-loras": lora.fully_sharded_loras,
        "--enable-lora-embedding-modules": getattr(lora, "enable_embedding_modules", False),
        "--enable-tower-connector-lora": lora.enable_tower_connector_lora,
        "a --lora-dtype that is not the model's": len(dtypes - {"auto", "None"}) > 1,
        # vLLM holds k_proj twice there, and would give its adapter to the keys alone.
        "a model whose keys are also its values": getattr(text, "attention_k_eq_v", False),
    }
    for name in "embed_tokens", "experts", "lm_head":
        conflicts[f"{name} in --lora-target-modules"] = name in targets
    if used := [name for name, is_used in conflicts.items() if is_used]:
        raise OverlayError(
            f"--enable-lora is not supported yet with {' or '.join(used)}. Start without one of "
            "them, or merge the adapter into the model."
        )
