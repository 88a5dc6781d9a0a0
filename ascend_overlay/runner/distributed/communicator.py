"""Collectives for a chip that has neither broadcast nor an int64 all-reduce."""

import torch
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from ascend_overlay.devices.overflow import current_check


class GatheringCommunicator(DeviceCommunicatorBase):
    """Rebuilds both from all-gather."""

    def all_reduce(self, input_: Tensor) -> Tensor:
        if check := current_check():  # another rank's part may bring a saturated one below 65504
            check.add(input_, defer=False)
        if input_.dtype != torch.int64:
            return super().all_reduce(input_)
        # Summed on the host: what the chip can do with int64 is not documented.
        return input_.copy_(self._from_each_rank(input_).cpu().sum(0))

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        return tensor.copy_(self._from_each_rank(tensor)[src])

    def _from_each_rank(self, tensor: Tensor) -> Tensor:
        return self.all_gather(tensor.contiguous()[None], dim=0)
