"""Plans the cache as whole tensors for each layer, and allocates what was planned."""

from collections import ChainMap, Counter
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheTensor, MambaSpec

from ascend_overlay.devices.native.gathered_decode import GatheredDecode
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import Page
from ascend_overlay.errors import OverlayError
from ascend_overlay.kv_cache.allocation import LayerCache, allocate_layer, view_layer
from ascend_overlay.kv_cache.layout import (
    Layout,
    SharedTensorGroup,
    block_bytes,
    count_state_groups,
    group_shared_tensors,
)
from ascend_overlay.logger import logger
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.base import backend_of_spec, cache_kernels
from ascend_overlay.runner.attention.paged_metadata import PagedKernels
from ascend_overlay.runner.memory import gib
from ascend_overlay.version_gates.adapter import spec_of, specs_of

_TYPICAL_CONTEXT = 4096  # for dividing recurrent layers; other lengths only waste more memory


class CachePlanner(DefaultKVCacheConfigBuilder):
    """Plans whole tensors, where vLLM lays recurrent states over K and V as views of one buffer."""

    def get_kv_cache_groups(self, vllm_config: VllmConfig, layers: dict[str, Any]) -> list[Any]:
        specs = {name: spec_of(layer) for name, layer in layers.items()}
        recurrent = [name for name in specs if isinstance(specs[name], MambaSpec)]
        paged = [name for name in specs if name not in recurrent]
        kinds = [paged] if paged else []
        if recurrent:
            state_bytes = sum(specs[name].page_size_bytes for name in recurrent)
            page_bytes = sum(specs[name].page_size_bytes for name in paged)
            context = min(vllm_config.model_config.max_model_len, _TYPICAL_CONTEXT)
            blocks = cdiv(context, vllm_config.cache_config.block_size)
            count = count_state_groups(len(recurrent), state_bytes, page_bytes, blocks)
            # Interleaved, so that each pipeline stage has its part of each group.
            kinds += (recurrent[first::count] for first in range(count))
        divide = super().get_kv_cache_groups
        return [
            group for names in kinds for group in divide(vllm_config, {n: layers[n] for n in names})
        ]

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[Any], num_blocks: int
    ) -> KVCacheConfig:
        """Describe the tensors as if they lay end to end in one buffer, which vLLM sizes by."""
        tensor_groups = _shared_tensors(vllm_config, kv_cache_groups)
        num_blocks = _within_tensor_limit(vllm_config, tensor_groups, num_blocks)
        total, offset = _bytes(tensor_groups, num_blocks), 0
        tensors: list[KVCacheTensor] = []
        for layout, layers in tensor_groups:
            stride = block_bytes(layout)
            strides = {"layer_stride": stride * num_blocks, "block_stride": stride}
            tensors += (KVCacheTensor(total, [name], offset=offset, **strides) for name in layers)
            offset += stride * num_blocks
        plan = KVCacheConfig(
            num_blocks=num_blocks if kv_cache_groups else 1,
            kv_cache_tensors=tensors,
            kv_cache_groups=kv_cache_groups,
            prefix_cache_retention_interval=vllm_config.cache_config.prefix_cache_retention_interval,
        )
        # vLLM has each new block of a hybrid zeroed, lest attention read an old state's bytes as K
        # and V. Here they share no memory, and zeroing would take launches in every layer.
        plan.needs_kv_cache_zeroing = False
        return plan


def allocate_caches(plan: KVCacheConfig) -> dict[str, LayerCache]:
    """Return each layer's cache. Layers of different cache groups may get the same one."""
    device, config = current_device(), get_current_vllm_config()
    layers = config.compilation_config.static_forward_context
    tensor_groups = _shared_tensors(config, plan.kv_cache_groups)
    if (size := _bytes(tensor_groups, plan.num_blocks)) > (free := device.memory().free):
        raise OverlayError(
            f"A KV cache of {plan.num_blocks} blocks takes {gib(size)}, and the {device.name} has "
            f"{gib(free)} free. Lower or drop --num-gpu-blocks-override."
        )
    caches: dict[str, LayerCache] = {}
    layouts = ChainMap(*(_layouts(config, group) for group in plan.kv_cache_groups))
    for first_layout, names in tensor_groups:
        first = layers[names[0]]
        block_kernel = first.get_attn_backend().kernels_of(first).blocks
        base = allocate_layer(device, first_layout, plan.num_blocks, block_kernel)
        by_layout = {first_layout: base}
        for name in names:
            layer, layout = layers[name], layouts[name]
            if layout not in by_layout:
                by_layout[layout] = view_layer(device, base, layout)
            cache = caches[name] = by_layout[layout]
            cache.block_rows = layer.get_attn_backend().block_rows(config, layer, layout)
    return caches


def share_for_alias(config: VllmConfig) -> float:
    """Return the share of the cache that one tensor may have, if a decode will alias the tensors.

    Gathering tiled blocks takes a plain alias of each tensor, and making one takes its size again.
    """
    windows = Counter(
        layer.sliding_window
        for layer in config.compilation_config.static_forward_context.values()
        if isinstance(kernels := cache_kernels(layer), PagedKernels)
        and isinstance(kernels.decode.kernel, GatheredDecode)
        and not kernels.shares_cache
    )
    if not windows or not current_device().tiles_blocks:
        return 0
    # Layers share tensors only across kinds, so the rarest kind's K and V are all distinct.
    return 1 / (2 * min(windows.values()))


def _within_tensor_limit(
    config: VllmConfig, tensor_groups: list[SharedTensorGroup], num_blocks: int
) -> int:
    """Lower the number of blocks to what the device's attention can address."""
    device = current_device()
    parts = (part for tensor_group in tensor_groups for part in tensor_group.layout)
    largest_page = max((part.nbytes for part in parts if isinstance(part, Page)), default=0)
    limit = device.max_cache_tensor_bytes
    if not limit or num_blocks * largest_page <= limit:
        return num_blocks
    most = limit // largest_page
    reason = f"one layer's K or V may hold {gib(limit)} on the {device.name}"
    if config.cache_config.num_gpu_blocks_override:
        raise OverlayError(f"Lower --num-gpu-blocks-override to {most} or less, as {reason}.")
    logger.info("The KV cache gets %d blocks and not %d, as %s.", most, num_blocks, reason)
    return most


def _bytes(tensor_groups: list[SharedTensorGroup], num_blocks: int) -> int:
    return num_blocks * sum(block_bytes(tensor_group.layout) for tensor_group in tensor_groups)


def _shared_tensors(config: VllmConfig, groups: list[Any]) -> list[SharedTensorGroup]:
    layouts = [_layouts(config, group) for group in groups]
    return group_shared_tensors(layouts, can_view=not current_device().tiles_blocks)


def _layouts(config: VllmConfig, group: Any) -> dict[str, Layout]:
    """Return the layouts of a group's layers, but for those that read another layer's cache."""
    layers = config.compilation_config.static_forward_context
    return {
        name: backend_of_spec(spec).cache_layout(config, name, spec)
        for name, spec in specs_of(group).items()
        if not getattr(layers.get(name), "kv_sharing_target_layer_name", None)
    }
