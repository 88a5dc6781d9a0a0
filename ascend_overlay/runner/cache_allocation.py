"""Allocates the cache that vLLM planned, as separate K and V on the device."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.v1.worker.utils import layer_spec_for_tensor

from ascend_overlay.devices.selection import current_device
from ascend_overlay.errors import OverlayError
from ascend_overlay.kv_cache.layer_cache import LayerCache, allocate_layer, bytes_per_block
from ascend_overlay.runner.configuration import model_shape
from ascend_overlay.runner.memory import gib


def allocate_caches(plan: Any) -> dict[str, LayerCache]:
    device, shape = current_device(), model_shape(get_current_vllm_config())
    specs = [layer_spec_for_tensor(plan, tensor)[1] for tensor in plan.kv_cache_tensors]
    pages = {(spec.block_size, spec.page_size_bytes) for spec in specs}
    if len(plan.kv_cache_groups) > 1 or pages != {(shape.block_size, bytes_per_block(shape))}:
        raise OverlayError(
            "The model's layers need KV caches of different kinds, which is not supported yet. "
            "Serve a dense model with full attention in every layer."
        )
    names = [name for tensor in plan.kv_cache_tensors for name in tensor.layers]
    size = len(names) * plan.num_blocks * bytes_per_block(shape)
    if size > (free := device.memory().free):
        raise OverlayError(
            f"A KV cache of {plan.num_blocks} blocks takes {gib(size)}, and the {device.name} has "
            f"{gib(free)} free. Lower or drop --num-gpu-blocks-override."
        )
    return {name: allocate_layer(device, shape, plan.num_blocks) for name in names}
