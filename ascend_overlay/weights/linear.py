"""Runs vLLM's linear layers with quantized weights. They have no `weight` for vLLM to load."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, QKVParallelLinear

from ascend_overlay.devices.native.quantized import Rows
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.selection import current_device
from ascend_overlay.weights.quant_weight import (
    MatrixFormat,
    PreparedWeight,
    ReadsOwnTensors,
    Shard,
    Source,
    read_weight,
)
from ascend_overlay.weights.tensor_files import FLOATS, TensorFiles


@dataclass(slots=True)
class QuantizedInput:
    """Takes the place of a norm's result, which only a `QuantizedLinear` can read."""

    rows: Rows
    shape: torch.Size  # of that result, which transformers' attention asks for
    ndim: ClassVar = 2  # so that vLLM passes it on as it is


class QuantizedLinear(LinearMethodBase, ReadsOwnTensors, KernelUser):
    def __init__(self, form: MatrixFormat, sources: dict[str, int | None]) -> None:
        self._format, self._sources = form, sources

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        *args: object,
        **kwargs: object,
    ) -> None:
        self._columns, self._rows = (input_size, input_size_per_partition), output_partition_sizes

    def load(self, layer: LinearBase, files: TensorFiles) -> None:
        sources = self._divide(layer)
        columns = Shard.of(*self._columns, layer.tp_rank, layer.tp_size)
        scheme, matrix = read_weight(files, self._format, sources, columns)
        self._held = PreparedWeight(scheme, matrix, current_device().torch_device)
        if self._format.holds_bias:
            files.discard(f"{source.layer}.bias" for source in sources)
            if layer.bias is not None:
                layer.bias.data.zero_()
        elif layer.bias is not None:
            parts = [s.cut(files.take(f"{s.layer}.bias", [s.rows], dtypes=FLOATS)) for s in sources]
            layer.bias.data.copy_(torch.cat(parts).to(layer.bias.dtype))

    def stored_shapes(self, layer: LinearBase) -> dict[str, tuple[int, int]]:
        """Return the shape that each of the layer's weights has in a float checkpoint."""
        return {f"{x.layer}.weight": (x.rows, self._columns[0]) for x in self._divide(layer)}

    def matrices(self) -> list[PreparedWeight]:
        return [self._held]

    def bind_kernels(self, layer: LinearBase, resolver: Resolver) -> None:
        self._held.bind_kernel(resolver)

    def apply(
        self, layer: LinearBase, x: Tensor | QuantizedInput, bias: Tensor | None = None
    ) -> Tensor:
        rows = x.rows if isinstance(x, QuantizedInput) else x.flatten(0, -2)
        out = self._held.apply(rows).unflatten(0, x.shape[:-1])
        return out if bias is None or self._format.holds_bias else out.add_(bias)

    def _divide(self, layer: LinearBase) -> list[Source]:
        shares = [
            Shard.of(total, size, layer.tp_rank, layer.tp_size)
            for total, size in zip(segment_rows(layer), self._rows, strict=True)
        ]
        sources = []
        for name, count in self._sources.items():
            sources.append(Source(name, shares[:count]))
            shares = shares[count:]
        return sources


def segment_rows(layer: LinearBase) -> list[int]:
    """Return the rows of each of a fused layer's parts, over all ranks."""
    if isinstance(layer, QKVParallelLinear):  # which counts a repeated KV head each time
        heads = layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads
        return [count * layer.head_size for count in heads]
    return getattr(layer, "output_sizes", [layer.output_size])
