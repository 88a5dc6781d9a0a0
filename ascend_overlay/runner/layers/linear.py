"""Runs unquantized linear layers on the device's matmul: NZ on the 310P, oneDNN's on the host."""

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.linear import LINEAR
from ascend_overlay.devices.shapes import RowShape


class DeviceLinearMethod(UnquantizedLinearMethod, KernelUser):
    """Serves one layer. A head that is tied to the embedding becomes a second copy."""

    def bind_kernels(self, layer: LinearBase, resolver: Resolver) -> None:
        if hasattr(self, "_kernel"):  # a draft shares the target's head
            return
        weight = layer.weight.data
        self._kernel = resolver.resolve(LINEAR, RowShape(weight.dtype, weight.shape[1]))
        layer.weight = nn.Parameter(self._kernel.prepack(weight), requires_grad=False)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernel.apply(x, layer.weight, bias)


def use_device_linear_methods(model: nn.Module, config: ModelConfig, device: torch.device) -> None:
    """Replace the method of each unquantized linear layer, and of the LM head."""
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            # A head in another dtype is cast at each call, which needs the plain layout.
            is_wanted = config.head_dtype == config.dtype
        else:
            is_wanted = type(getattr(layer, "quant_method", None)) is UnquantizedLinearMethod
        if is_wanted and _is_matrix_in(layer, config.dtype, device):
            layer.quant_method = DeviceLinearMethod()


def _is_matrix_in(layer: LinearBase, dtype: torch.dtype, device: torch.device) -> bool:
    # Convolutions pose as linear layers, a router may be in float32 and a pooler on the host.
    weight = layer.weight
    return weight.dim() == 2 and weight.dtype == dtype and weight.device.type == device.type
