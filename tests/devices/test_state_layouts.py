"""A convolution's state may be stored channel by channel, as VLLM_SSM_CONV_STATE_LAYOUT=DS asks."""

import numpy as np
import pytest
import torch

from ascend_overlay.devices.mamba_batch import StateBatch
from ascend_overlay.devices.native.mamba import convolve
from ascend_overlay.simulator import counters

WIDTH, CHANNELS = 4, 32


@pytest.mark.parametrize("lens", [(1, 1), (2, 5)])
def test_a_transposed_cache_gives_the_same_and_only_its_blocks_are_written(npu, lens):
    batch = StateBatch(np.array(lens), np.array([0, 3]), np.array([5, 7]))
    x, weight = torch.randn(sum(lens), CHANNELS).npu(), torch.randn(WIDTH, CHANNELS).npu()
    states = torch.randn(9, WIDTH - 1, CHANNELS)
    outcomes = []
    for cache in states.npu(), states.mT.contiguous().npu().mT:
        counters.reset()
        result = convolve(npu, WIDTH, batch)(x, weight, None, cache)
        assert counters.snapshot()["bytes_written"]["aten::index_copy_"] == states[:2].nbytes
        outcomes.append((result.cpu(), cache.cpu()))
    torch.testing.assert_close(*outcomes)
