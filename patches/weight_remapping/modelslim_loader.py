from typing import Any

from ascend_overlay.patches.vllm_classes import ATTENTION, LINEAR, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_NAME = "modelslim"


def _register(register_model_loader: Any) -> None:
    from ascend_overlay.runner.modelslim.loader import ModelSlimLoader

    register_model_loader(_NAME)(ModelSlimLoader)


def _probe() -> Evidence:
    from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER as loaders

    return Evidence(_NAME not in loaders, f"load formats: {sorted(loaders)}")


# One loader, not the mapper hook and a patch for each model that skips it: the tensors that vLLM
# has no name for never reach a model's own loading.
PATCH = Patch(
    id="modelslim-loader",
    family=Family.WEIGHT_REMAPPING,
    kind=Kind.REGISTER,
    targets={f"vllm.model_executor.model_loader:register_model_loader[{_NAME}]": _register},
    versions=">=0.34.0",
    reason=(
        "Loading stops at ModelSlim's names for cache scales and indexer rotations, and ignores "
        "its index file. With quantization on, vLLM also does not notice a tensor that is missing. "
        "The loader also changes the vLLM layers that it fills, as the checkpoint's tensors "
        "require: it gives linear layers a bias, adds a norm's bias in a forward hook, and sets "
        "the cache dtype of attention and MLA layers to int8. It tells an MTP draft whether it has "
        "an embedding and a head of its own, and rotates its input in a hook after QuaRot. An "
        "EAGLE-3 head gets that rotation in its weights."
    ),
    remove_when="vLLM's loader maps ModelSlim's names in every model, and accounts for each.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Formats register their own loaders."),
    probe=_probe,
    relies_on=(
        *members(LINEAR, "input_size", "output_size", "quant_method", "tp_rank", "tp_size"),
        *members(
            "vllm.model_executor.layers.linear:ColumnParallelLinear",
            "bias",
            "output_partition_sizes",
            "weight_loader",
        ),
        "vllm.model_executor.layers.linear:MergedColumnParallelLinear.output_sizes",
        *members(
            "vllm.model_executor.layers.linear:QKVParallelLinear",
            "head_size",
            "total_num_heads",
            "total_num_kv_heads",
        ),
        *members(
            "vllm.model_executor.layers.linear:RowParallelLinear",
            "bias",
            "output_partition_sizes",
            "weight_loader",
        ),
        *members("vllm.model_executor.layers.layernorm:RMSNorm", "forward_native", "weight"),
        "vllm.model_executor.layers.attention.mla_attention:MLAAttention.kv_cache_dtype",
        *members(
            ATTENTION,
            "head_size",
            "impl",
            "kv_cache_torch_dtype",
            "num_kv_heads",
        ),
    ),
)
