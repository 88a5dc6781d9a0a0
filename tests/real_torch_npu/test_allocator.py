"""The real allocator has not read its variable by the time that a worker sets it."""

import pytest


def _is_expandable():
    import torch
    import torch_npu

    kept = torch.empty(2**24, device="npu")
    (segment,) = [x for x in torch_npu.npu.memory_snapshot() if x["total_size"] >= kept.nbytes]
    return segment["is_expandable"]


@pytest.mark.parametrize("chip", ["310p", "a2"])
def test_a_worker_allocates_from_expandable_segments(with_card, chip):
    assert with_card(chip).on_card(_is_expandable)
