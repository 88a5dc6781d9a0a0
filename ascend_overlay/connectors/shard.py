"""Describes the cache tensors that one worker holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm.config import VllmConfig

from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.kv_cache.block_layout import BlockBytes, HeadShard, in_model_order
from ascend_overlay.version_gates.adapter import specs_of


def describe_shard(
    config: VllmConfig,
    groups: list[Any],
    caches: Mapping[str, LayerCache],
    device: Device,
    rank: int,
) -> list[BlockBytes]:
    """Describe a block of each tensor that tensor-parallel rank `rank` holds."""
    ranks = config.parallel_config.tensor_parallel_size

    def describe(layer: str, group: int) -> Iterator[BlockBytes]:
        cache = caches[layer]
        for part, (blocks, layout) in enumerate(zip(cache, cache.block_rows, strict=True)):
            described = BlockBytes(
                layer=layer,
                part=part,
                group=group,
                dtype=str(blocks.dtype).removeprefix("torch."),
                order=layout.order,
                rows=layout.rows,
                segments=tuple(
                    HeadShard.of(heads, size * blocks.itemsize, rank, ranks)
                    for heads, size in layout.segments
                ),
            )
            if described.nbytes != blocks.shape[1:].numel() * blocks.itemsize:
                raise RuntimeError(f"{described} does not describe {blocks.shape}")
            yield described

    return in_model_order(
        tensor
        for number, group in enumerate(groups)
        for layer in specs_of(group)
        for tensor in describe(layer, number)
    )
