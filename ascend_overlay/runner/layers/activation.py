"""SwiGLU, which vLLM dispatches by class where the other layers go through its operators."""

from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul

from ascend_overlay.devices.selection import current_device


class DeviceSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return current_device().kernels.swiglu(x)
