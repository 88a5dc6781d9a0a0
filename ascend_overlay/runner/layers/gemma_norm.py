"""Runs the norm of Gemma, Qwen3-Next and Qwen3.5 on the device's kernel."""

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.norm import GEMMA_RMS_NORM
from ascend_overlay.devices.shapes import RowShape


class DeviceGemmaRMSNorm(GemmaRMSNorm, KernelUser):
    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        weight = self.weight.data
        kernel = resolver.resolve(GEMMA_RMS_NORM, RowShape(weight.dtype, len(weight)))
        self._kernel = kernel(weight, self.variance_epsilon)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | Pair:
        return self._kernel.norm(x) if residual is None else self._kernel.add_and_norm(x, residual)
