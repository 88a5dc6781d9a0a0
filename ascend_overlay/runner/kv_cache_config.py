"""Plans the cache as whole tensors for each layer, and allocates what was planned."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheTensor, MambaSpec, MLAAttentionSpec

from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import Page
from ascend_overlay.errors import OverlayError
from ascend_overlay.kv_cache.allocation import LayerCache, allocate_shared_tensors
from ascend_overlay.kv_cache.layout import (
    Layout,
    SharedTensorGroup,
    State,
    block_bytes,
    count_state_groups,
    group_shared_tensors,
)
from ascend_overlay.logger import logger
from ascend_overlay.runner.memory import gib
from ascend_overlay.version_gates.adapter import spec_of, specs_of

_TYPICAL_CONTEXT = 4096  # for dividing recurrent layers; other lengths only waste more memory


class CachePlanner(DefaultKVCacheConfigBuilder):
    """vLLM's own plan lays recurrent states over K and V, as views of one buffer."""

    def get_kv_cache_groups(self, vllm_config: Any, layers: dict[str, Any]) -> list[Any]:
        specs = {name: spec_of(layer) for name, layer in layers.items()}
        recurrent = [name for name in specs if isinstance(specs[name], MambaSpec)]
        paged = [name for name in specs if name not in recurrent]
        kinds = [paged] if paged else []
        if recurrent:
            state_bytes = sum(specs[name].page_size_bytes for name in recurrent)
            page_bytes = sum(specs[name].page_size_bytes for name in paged)
            context = min(vllm_config.model_config.max_model_len, _TYPICAL_CONTEXT)
            blocks = -(-context // vllm_config.cache_config.block_size)
            count = count_state_groups(len(recurrent), state_bytes, page_bytes, blocks)
            # Interleaved, so that each pipeline stage has its part of each group.
            kinds += (recurrent[first::count] for first in range(count))
        divide = super().get_kv_cache_groups
        return [
            group for names in kinds for group in divide(vllm_config, {n: layers[n] for n in names})
        ]

    def get_kv_cache_config_from_groups(
        self, vllm_config: Any, kv_cache_groups: list[Any], num_blocks: int
    ) -> KVCacheConfig:
        """Described as if the shelves lay end to end in one buffer, which vLLM sizes by."""
        tensor_groups = _shared_tensors(vllm_config, kv_cache_groups)
        num_blocks = _within_tensor_limit(vllm_config, tensor_groups, num_blocks)
        total, offset = _bytes(tensor_groups, num_blocks), 0
        tensors: list[KVCacheTensor] = []
        for layout, layers in tensor_groups:
            stride = block_bytes(layout)
            strides = {"layer_stride": stride * num_blocks, "block_stride": stride}
            tensors += (KVCacheTensor(total, [name], offset=offset, **strides) for name in layers)
            offset += stride * num_blocks
        return KVCacheConfig(
            num_blocks=num_blocks if kv_cache_groups else 1,
            kv_cache_tensors=tensors,
            kv_cache_groups=kv_cache_groups,
            prefix_cache_retention_interval=vllm_config.cache_config.prefix_cache_retention_interval,
        )


def allocate_caches(plan: KVCacheConfig) -> dict[str, LayerCache]:
    device, tensor_groups = (
        current_device(),
        _shared_tensors(get_current_vllm_config(), plan.kv_cache_groups),
    )
    if (size := _bytes(tensor_groups, plan.num_blocks)) > (free := device.memory().free):
        raise OverlayError(
            f"A KV cache of {plan.num_blocks} blocks takes {gib(size)}, and the {device.name} has "
            f"{gib(free)} free. Lower or drop --num-gpu-blocks-override."
        )
    return allocate_shared_tensors(device, tensor_groups, plan.num_blocks)


def _within_tensor_limit(
    config: Any, tensor_groups: list[SharedTensorGroup], num_blocks: int
) -> int:
    """Lower the number of blocks to what the device's attention can address."""
    device = current_device()
    pages = [
        part.nbytes
        for tensor_group in tensor_groups
        for part in tensor_group.layout
        if isinstance(part, Page)
    ]
    if not (limit := device.max_cache_tensor_bytes) or num_blocks * max(pages, default=0) <= limit:
        return num_blocks
    most, reason = (
        limit // max(pages),
        f"one layer's K or V may hold {gib(limit)} on the {device.name}",
    )
    if config.cache_config.num_gpu_blocks_override:
        raise OverlayError(f"Lower --num-gpu-blocks-override to {most} or less, as {reason}.")
    logger.info("The KV cache gets %d blocks and not %d, as %s.", most, num_blocks, reason)
    return most


def _bytes(tensor_groups: list[SharedTensorGroup], num_blocks: int) -> int:
    return num_blocks * sum(block_bytes(tensor_group.layout) for tensor_group in tensor_groups)


def _shared_tensors(config: Any, groups: list[Any]) -> list[SharedTensorGroup]:
    return group_shared_tensors(
        [{name: _layout(config, name, spec) for name, spec in specs_of(g).items()} for g in groups]
    )


def _layout(config: Any, name: str, spec: Any) -> Layout:
    if isinstance(spec, MambaSpec):
        return tuple(map(State, spec.shapes, spec.dtypes))
    sizes = [spec.head_size, spec.head_size_v]
    if isinstance(spec, MLAAttentionSpec):
        model = config.model_config.hf_text_config
        sizes = [model.kv_lora_rank, model.qk_rope_head_dim]
        if sum(sizes) != spec.head_size:  # an indexer's keys
            sizes = [spec.head_size]
    layout = tuple(Page(spec.block_size, spec.num_kv_heads, size, spec.dtype) for size in sizes)
    if block_bytes(layout) != spec.unpadded_page_size_bytes:
        raise OverlayError(
            f"Layer {name} keeps a packed or compressed KV cache, which is not supported yet. "
            "Serve another model."
        )
    if isinstance(spec, MLAAttentionSpec) and spec.dtype == torch.int8:  # the latents alone
        return layout[0], layout[1]._replace(dtype=config.model_config.dtype)
    return layout
