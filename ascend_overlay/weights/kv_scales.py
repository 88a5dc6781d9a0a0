"""Reads a checkpoint's KV cache scales and offsets, and its indexer rotations."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.weights.names import (
    CACHE_RANGES,
    FP8_CACHE_RANGES,
    INDEXER_ROTATIONS,
    UNUSED_RANGES,
)
from ascend_overlay.weights.quant_weight import Shard
from ascend_overlay.weights.tensor_files import FLOATS, TensorFiles

if TYPE_CHECKING:
    from vllm.model_executor.models.deepseek_v2 import Indexer


def read_ranges(
    files: TensorFiles, attention: str, kinds: list[str], channels: Shard, device: Device
) -> list[QuantParams] | None:
    """Return this rank's scale and offset for each of `kinds`, such as "key" and "value".

    Returns None if the checkpoint does not quantize them.
    """
    names = [[f"{attention}.{suffix}" for suffix in CACHE_RANGES[kind]] for kind in kinds]
    if not any(name in files for pair in names for name in pair):
        return None
    shapes = [channels.total], [channels.total, 1]
    ranges = []
    for scale_name, offset_name in names:
        scale = files.take(scale_name, *shapes, dtypes=FLOATS)
        offset = files.take(offset_name, *shapes)
        if not ((scale > 0) & scale.isfinite()).all():
            files.refuse(scale_name, "holds values that are not above 0")
        scale, offset = (
            channels.cut(x.flatten()).to(device.torch_device, torch.float32, copy=True)
            for x in (scale, offset)
        )
        ranges.append(QuantParams(scale=scale, offset=offset))
    return ranges


def discard_ranges(files: TensorFiles, attention: str) -> bool:
    """Discard a layer's remaining cache scales, and return whether any is meant for the cache."""
    suffixes = [suffix for pair in (*CACHE_RANGES.values(), FP8_CACHE_RANGES) for suffix in pair]
    usable = [f"{attention}.{suffix}" for suffix in suffixes]
    were_left = any(name in files.left for name in usable)
    files.discard(usable + [f"{attention}.{suffix}" for suffix in UNUSED_RANGES])
    return were_left


def read_rotations(
    files: TensorFiles, attention: str, indexer: "Indexer", device: Device
) -> list[Tensor]:
    """Return the indexer's query and key rotations on the device, or [] if there are none."""
    names = [f"{attention}.{suffix}" for suffix in INDEXER_ROTATIONS]
    size = indexer.head_dim
    if not any(name in files for name in names):
        return []
    found = (files.take(name, [size, size], dtypes=FLOATS) for name in names)
    return [x.to(torch.get_default_dtype(), copy=True).to(device.torch_device) for x in found]
