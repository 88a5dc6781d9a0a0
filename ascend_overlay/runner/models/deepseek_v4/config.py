"""Reads DeepSeek-V4's config, and says what of it is not served. The front end runs this."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ascend_overlay.blockers import Blocker, Blockers
from ascend_overlay.devices.interface import Device
from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.errors import OverlayError
from ascend_overlay.weights.description import METHOD
from ascend_overlay.weights.methods import stored_method

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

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


def check_deepseek_v4(config: "VllmConfig", found: Blockers) -> None:
    """Add every reason against its config and the flags."""
    model, parallel = config.model_config, config.parallel_config
    if unserved := ", ".join(_unserved_fields(model)):
        why = f"{model.model} is a DeepSeek-V4 that has {unserved}, which is not supported yet."
        found.append(Blocker(model.model, why, "Serve another model."))
    if (groups := model.hf_text_config.o_groups) % (size := parallel.tensor_parallel_size):
        flag = "--tensor-parallel-size"
        why = f"DeepSeek-V4 cannot be split over {size} workers."
        fix = f"Set {flag} to a divisor of its {groups} groups of heads."
        found.append(Blocker(flag, why, fix, {flag: str(math.gcd(groups, size))}))
    found += _blockers(
        rows_per_block(config),
        parallel.pipeline_parallel_size,
        config.scheduler_config.disable_hybrid_kv_cache_manager,
        config.lora_config is not None,
        model.enable_prompt_embeds,
        model.using_transformers_backend(),
        model.runner_type,
    )


def blockers_of_flags(arguments: "EngineArgs") -> Iterator[Blocker]:
    """Yield the flags that no DeepSeek-V4 takes, for when there is no model to read."""
    return _blockers(
        arguments.block_size or DEFAULT_BLOCK_SIZE,
        arguments.pipeline_parallel_size,
        arguments.disable_hybrid_kv_cache_manager,
        arguments.enable_lora,
        arguments.enable_prompt_embeds,
        arguments.model_impl == "transformers",
        arguments.runner,
    )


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


def _blockers(
    block_size: int,
    stages: int,
    has_one_cache_group: bool,
    has_lora: bool,
    has_prompt_embeds: bool,
    is_from_transformers: bool,
    runner: str,
) -> Iterator[Blocker]:
    if block_size % _ROWS_PER_STATE:
        flag = "--block-size"
        fix = f"Set it to a multiple of {_ROWS_PER_STATE}, or leave it out."
        yield Blocker(flag, f"DeepSeek-V4 cannot take {flag} {block_size}.", fix, {flag: None})
    unserved = {
        "--pipeline-parallel-size": stages > 1,
        "--disable-hybrid-kv-cache-manager": has_one_cache_group,
        "--enable-lora": has_lora,
        "--enable-prompt-embeds": has_prompt_embeds,  # hashed layers need the ids
        "--model-impl transformers": is_from_transformers,
        f"--runner {runner}": runner not in ("auto", "generate"),
    }
    for given in (given for given, is_used in unserved.items() if is_used):
        flag, why = given.split()[0], f"DeepSeek-V4 is not supported yet with {given}."
        yield Blocker(flag, why, f"Start without {flag}.", {flag: None})
