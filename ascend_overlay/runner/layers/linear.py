"""Lays the loaded weights out for the device's matmul: NZ on the 310P, oneDNN's on the host."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import LinearKernel

_POOLING_HEADS = ("pooler", "classifier", "score")  # vLLM's names for them


class PreparedLinearMethod(UnquantizedLinearMethod):
    def __init__(self, kernel: LinearKernel) -> None:
        super().__init__()
        self._kernel = kernel

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernel.apply(x, layer.weight, bias)


def prepack_weights(model: Any, device: Device, dtype: torch.dtype, with_head: bool) -> None:
    """One layer at a time, so that no more than one weight is ever held twice.

    A head tied to the embedding becomes a second copy, as a lookup needs the plain layout.
    """
    kernels, usual = device.kernels, (2, dtype, device.torch_type)
    prepared = PreparedLinearMethod(kernels.linear)
    for layer in list(model.modules()):
        method: Any = getattr(layer, "quant_method", None)
        if hasattr(method, "prepack"):
            method.prepack(layer, kernels)
            continue
        is_linear = type(method) is UnquantizedLinearMethod
        wanted = with_head if isinstance(layer, ParallelLMHead) else is_linear
        # Convolutions pose as linear layers, a router may be in float32 and a pooler on the host.
        if wanted and (layer.weight.dim(), layer.weight.dtype, layer.weight.device.type) == usual:
            layer.weight = nn.Parameter(kernels.linear.prepare(layer.weight.data), False)
            layer.quant_method = prepared


def move_poolers_to_host(model: nn.Module) -> None:
    """Moves the pooling heads to the host, where they compute in float32 on the host's lengths."""
    for name, part in model.named_modules():
        if name.rpartition(".")[2] in _POOLING_HEADS:
            part.to("cpu")
        # A plain dict hides these from `to`. They hold sentence-transformers' Dense layers.
        if isinstance(part, DispatchPooler):
            for pooler in part.poolers_by_task.values():
                pooler.to("cpu")
