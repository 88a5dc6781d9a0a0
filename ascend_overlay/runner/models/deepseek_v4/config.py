"""Reads DeepSeek-V4's config, and says what of it is not served. The front end runs this."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ascend_overlay.devices.interface import Device
from ascend_overlay.environment import PLUGIN_NAME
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
_ROWS_PER_BLOCK = "rows_per_block"
_MAX_HC_EPS = 1e-5  # see `HyperConnection`


def is_deepseek_v4(model: "ModelConfig") -> bool:
    return bool(model.hf_text_config.model_type == "deepseek_v4")


def compress_ratios(text: "PretrainedConfig") -> list[int]:
    """Return each layer's ratio, which is 0 for one that has only the window."""
    return [text.compress_rates.get(kind, 0) for kind in text.layer_types]


def rows_per_block(config: "VllmConfig") -> int:
    """Return --block-size as it was given, once `keep_block_size` has noted it."""
    noted = config.additional_config.get(PLUGIN_NAME, {}).get(_ROWS_PER_BLOCK)
    cache = config.cache_config
    return int(
        noted or (cache.block_size if cache.user_specified_block_size else DEFAULT_BLOCK_SIZE)
    )


def keep_block_size(config: "VllmConfig") -> None:
    """Note the size, as vLLM overwrites it with its smallest group's and a model may be rebuilt."""
    config.additional_config[PLUGIN_NAME][_ROWS_PER_BLOCK] = rows_per_block(config)


def check_checkpoint(name: str, text: "PretrainedConfig", device: Device) -> None:
    """Raise a start-up error for a device or a format that no flag would make do."""
    if not device.has_latent_cache:
        raise OverlayError(
            f"{name} is a DeepSeek-V4 ({ARCHITECTURE}), which the {device.name} cannot serve. "
            "Serve it on an A2 or A3, or on the host."
        )
    method = stored_method(getattr(text, "quantization_config", None) or {})
    if method not in ("", METHOD):
        raise OverlayError(
            f"{name} is a DeepSeek-V4 in {method}, which is not supported yet. Serve it "
            "unquantized, or as ModelSlim has exported it."
        )


def check_deepseek_v4(config: "VllmConfig") -> None:
    """Raise a start-up error with every reason against its config and the flags."""
    faults = list(_faults_of_flags(config))
    if unserved := ", ".join(_unserved_fields(config.model_config)):
        faults.insert(0, f"It has {unserved}, which is not supported yet: serve another model.")
    if faults:
        raise OverlayError(f"{config.model_config.model} is a DeepSeek-V4. {' '.join(faults)}")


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
    model, parallel = config.model_config, config.parallel_config
    if (groups := model.hf_text_config.o_groups) % parallel.tensor_parallel_size:
        yield f"Set --tensor-parallel-size to a divisor of its {groups} groups of heads."
    if rows_per_block(config) % _ROWS_PER_STATE:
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
