"""`index_copy_` is one launch with no wait, which steps and their graphs rely on.

torch_npu has a second version, which reads each index on the host. Only NZ tensors may get that.
"""

import pytest
import torch

from ascend_overlay.devices.selection import current_device
from tests.real_torch_npu.cann import take_counts, take_notes


def _watch(dtype, shape):
    npu = current_device()
    npu.enter_thread()
    target = torch.empty(8, *shape, dtype=dtype, device=npu.torch_device)
    rows, index = torch.empty_like(target[:2]), torch.tensor([7, 3]).npu()
    npu.synchronize()
    take_notes(), take_counts()
    target.index_copy_(0, index, rows)
    waits = take_counts().waits
    npu.synchronize()
    return waits, [name for name, _ in take_notes() if not name.startswith("sync")]


@pytest.mark.parametrize("chip", ["310p", "a2"])
def test_a_plain_tensor_takes_one_launch(with_card, chip):
    for dtype in torch.float32, torch.float16, torch.int32, torch.int8:
        for shape in (), (32,), (3, 32), (2, 16, 16):
            found = with_card(chip).on_card(_watch, dtype, shape)
            assert found == (0, ["aclnnInplaceIndexCopy"]), (dtype, shape)
