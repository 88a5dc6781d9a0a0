"""Runs SwiGLU on the running model's kernel. vLLM dispatches it by class, not as an operator."""

from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul

from ascend_overlay.devices.ops.activation import SWIGLU
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.runner.layers.model_kernels import find_kernel


class DeviceSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        kernel = find_kernel(SWIGLU, RowShape(x.dtype, int(x.shape[-1])))
        return kernel(x) if kernel else self.forward_native(x)
