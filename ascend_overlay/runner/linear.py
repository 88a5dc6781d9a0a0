"""Lays the loaded weights out for the device's matmul: NZ on the 310P, oneDNN's on the host."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ascend_overlay.devices.kernels import LinearKernel


class PreparedLinearMethod(UnquantizedLinearMethod):
    def __init__(self, kernel: LinearKernel) -> None:
        super().__init__()
        self._kernel = kernel

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernel.apply(x, layer.weight, bias)


def prepare_linear_layers(model: Any, kernel: LinearKernel, with_head: bool) -> None:
    """One layer at a time, so that no more than one weight is ever held twice.

    A head tied to the embedding becomes a second copy, as a lookup needs the plain layout.
    """
    method = PreparedLinearMethod(kernel)
    for layer in model.modules():
        is_linear = type(getattr(layer, "quant_method", None)) is UnquantizedLinearMethod
        if with_head if isinstance(layer, ParallelLMHead) else is_linear:
            layer.weight = nn.Parameter(kernel.prepare(layer.weight.data), requires_grad=False)
            layer.quant_method = method
