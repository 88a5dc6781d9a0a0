"""Describes the cache tensors that one worker holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm.v1.kv_cache_interface import MLAAttentionSpec

from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.allocation import LayerCache, StateCache
from ascend_overlay.kv_cache.block_layout import BlockBytes, HeadShard, in_model_order
from ascend_overlay.version_gates.adapter import specs_of


def describe_shard(
    config: Any, groups: list[Any], caches: Mapping[str, LayerCache], device: Device, rank: int
) -> list[BlockBytes]:
    """`rank` is the tensor-parallel one. Lengths come from each tensor's own shape and dtype."""
    ranks = config.parallel_config.tensor_parallel_size

    def describe(layer: str, spec: Any, group: int) -> Iterator[BlockBytes]:
        cache = caches[layer]
        for part, blocks in enumerate(cache):
            values = blocks.shape[1:].numel()
            if isinstance(cache, StateCache):
                owner = config.compilation_config.static_forward_context[layer]
                order, (rows, sizes) = "rows", owner.state_heads()[part]
            else:
                order = "NZ tiles" if device.tiles_blocks else "rows"
                rows = 1 if device.tiles_blocks else blocks.shape[1]
                sizes = [(_kv_heads(config, spec, ranks), values // rows // spec.num_kv_heads)]
            runs = tuple(HeadShard.of(n, size * blocks.itemsize, rank, ranks) for n, size in sizes)
            dtype = str(blocks.dtype).removeprefix("torch.")
            described = BlockBytes(layer, part, group, dtype, order, rows, runs)
            if described.nbytes != values * blocks.itemsize:
                raise RuntimeError(f"{described} does not describe {blocks.shape}")
            yield described

    return in_model_order(
        tensor
        for number, group in enumerate(groups)
        for layer, spec in specs_of(group).items()
        for tensor in describe(layer, spec, number)
    )


def _kv_heads(config: Any, spec: Any, ranks: int) -> int:
    if isinstance(spec, MLAAttentionSpec):
        return 1
    if spec.num_kv_heads > 1:
        return spec.num_kv_heads * ranks
    return min(ranks, config.model_config.get_total_num_kv_heads())
