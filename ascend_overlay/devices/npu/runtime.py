"""What all Ascend chips share: opening a card, and its memory."""

import torch
import torch_npu

from ascend_overlay.devices.interface import Device, Memory
from ascend_overlay.errors import OverlayError

NZ = 29  # torch_npu's number for the tiled format FRACTAL_NZ
TILE = 16  # the side of an NZ tile of float16


def to_nz(tensor: torch.Tensor) -> torch.Tensor:
    return torch_npu.npu_format_cast(tensor, NZ)


class Npu(Device):
    torch_type = "npu"
    dispatch_key = "PrivateUse1"
    # CANN's operators take workspace that depends on their shapes, and the allocator fragments.
    # The figure is a judgement: no card has been measured.
    workspace_share = 0.1
    default_cache_limit = None

    soc_versions: range

    def open(self, index: int) -> None:
        if not torch_npu.npu.is_available():
            raise OverlayError(
                "torch_npu sees no Ascend card. Check `npu-smi info` and "
                "ASCEND_RT_VISIBLE_DEVICES, or set ASCEND_OVERLAY_DEVICE to cpu or sim-310p."
            )
        self.torch_device = torch.device("npu", index)
        torch_npu.npu.set_device(self.torch_device)
        if (soc := torch_npu.npu.get_soc_version()) not in self.soc_versions:
            raise OverlayError(
                f"The card is a {torch_npu.npu.get_device_name(index)} (SoC version {soc}), which "
                f"is not supported yet. Use an {self.name}, or set ASCEND_OVERLAY_DEVICE=cpu."
            )
        torch_npu.npu.set_compile_mode(jit_compile=False)
        torch_npu.npu.config.allow_internal_format = True
        self._free_when_opened: int = torch_npu.npu.mem_get_info()[0]

    def seed(self, seed: int) -> None:
        torch_npu.npu.manual_seed_all(seed)

    def synchronize(self) -> None:
        torch_npu.npu.synchronize()

    def memory(self) -> Memory:
        torch_npu.npu.synchronize()
        torch_npu.npu.empty_cache()
        free, total = torch_npu.npu.mem_get_info()
        reserved = torch_npu.npu.memory_reserved()
        # The drop in free memory also counts what CANN took behind torch's back.
        held = max(self._free_when_opened - free, reserved)
        return Memory(total, free, held, transient=torch_npu.npu.max_memory_reserved() - reserved)

    def reset_peak_memory(self) -> None:
        torch_npu.npu.reset_peak_memory_stats()
