"""Reads DeepSeek-V4's config, and says what of it is not served. The front end runs this."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError
from ascend_overlay.weights.description import METHOD
from ascend_overlay.weights.methods import stored_method

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig, VllmConfig

ARCHITECTURE = "DeepseekV4ForCausalLM"
SPARSE_RATIO = 4  # of the layers that have an indexer, and whose compressed rows overlap
DENSE_RATIO = 128
DEFAULT_BLOCK_SIZE = 32  # in rows
_ROWS_PER_STATE = 4  # a token's largest state is as wide as this many rows
_MAX_HC_EPS = 1e-5  # see `HyperConnection`


def is_deepseek_v4(model: "ModelConfig") -> bool:
    return bool(model.hf_text_config.model_type == "deepseek_v4")


def compress_ratios(text: "PretrainedConfig") -> list[int]:
    """Return each layer's ratio, which is 0 for one that has only the window."""
    return [text.compress_rates.get(kind, 0) for kind in text.layer_types]


def check_deepseek_v4(config: "VllmConfig", device: Device) -> None:
    """Raise a start-up error with every reason against serving it so."""
    name = f"{config.model_config.model} is a DeepSeek-V4"
    if not device.has_latent_cache:
        raise OverlayError(
            f"{name} ({ARCHITECTURE}), which the {device.name} cannot serve. Serve it on an A2 or "
            "A3, or on the host."
        )
    settings = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    if (method := stored_method(settings)) not in ("", METHOD):
        raise OverlayError(
            f"{name} in {method}, which is not supported yet. Serve it unquantized, or as "
            "ModelSlim has exported it."
        )
    if unserved := list(_unserved_fields(config.model_config)):
        raise OverlayError(
            f"{name} with {', '.join(unserved)}, which is not supported yet. Serve another model."
        )
    if faults := list(_faults_of_flags(config)):
        raise OverlayError(f"{name}. {' '.join(faults)}")


def _unserved_fields(model: "ModelConfig") -> Iterator[str]:
    text = model.hf_text_config
    if model.architectures != [ARCHITECTURE]:
        yield f"the architecture {model.architectures[0]}"
    fixed = {
        "scoring_func": "sqrtsoftplus",
        "hidden_act": "silu",
        "norm_topk_prob": True,
        "n_shared_experts": 1,
        "mlp_bias": False,
        "tie_word_embeddings": False,
        "compress_rates": {
            "compressed_sparse_attention": SPARSE_RATIO,
            "heavily_compressed_attention": DENSE_RATIO,
        },
    }
    yield from (f"{x}={getattr(text, x)}" for x in fixed if getattr(text, x) != fixed[x])
    if text.hc_eps > _MAX_HC_EPS:
        yield f"hc_eps={text.hc_eps}"
    for kind in "main", "compress":
        if (rope_type := text.rope_parameters[kind]["rope_type"]) not in ("default", "yarn"):
            yield f"rope_type={rope_type}"


def _faults_of_flags(config: "VllmConfig") -> Iterator[str]:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    if (groups := model.hf_text_config.o_groups) % parallel.tensor_parallel_size:
        yield f"Set --tensor-parallel-size to a divisor of its {groups} groups of heads."
    if cache.user_specified_block_size and cache.block_size % _ROWS_PER_STATE:
        yield f"Set --block-size to a multiple of {_ROWS_PER_STATE}, or leave it out."
    scheduler = config.scheduler_config
    unserved = {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--disable-hybrid-kv-cache-manager": scheduler.disable_hybrid_kv_cache_manager,
        "--enable-lora": config.lora_config is not None,
        "--enable-prompt-embeds": model.enable_prompt_embeds,  # hashed layers need the ids
        "--model-impl transformers": model.using_transformers_backend(),
        f"--runner {model.runner_type}": model.runner_type != "generate",
    }
    yield from (f"Start without {flag}." for flag, is_used in unserved.items() if is_used)
