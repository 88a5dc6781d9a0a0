"""Offers torch_npu's top-k and top-p, which the 310P lacks."""

import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.top_k_top_p import TOP_K_TOP_P, TopKTopPKernel
from ascend_overlay.devices.shapes import RowShape

CANDIDATES = CandidateTable()


@CANDIDATES.offer(TOP_K_TOP_P)
def _top_k_top_p(device: Device, shape: RowShape) -> list[Candidate[TopKTopPKernel]]:
    # torch_npu documents k up to 1,024. The kernel's source takes any, and the trial tries more.
    def kernel(logits: Tensor, k: Tensor, p: Tensor) -> Tensor:
        return torch_npu.npu_top_k_top_p(logits, p, k).softmax(-1)

    return [Candidate("npu_top_k_top_p", kernel)]
