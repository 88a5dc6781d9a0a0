import pytest

from ascend_overlay.devices.confirmation import confirm_kernels
from ascend_overlay.errors import OverlayError
from ascend_overlay.kv_cache.layer_cache import allocate_layer, bytes_per_block
from ascend_overlay.simulator import counters
from tests.devices.shapes import shape_for


@pytest.mark.parametrize("head_size", range(16, 257, 16))
def test_the_default_block_size_suits_every_kernel(npu, head_size):
    block_size = npu.default_block_size(head_size)
    shape = shape_for(npu, head_size=head_size, block_size=block_size, num_heads=2)
    npu.check_shape(shape)
    assert block_size == (128 if head_size <= 128 else 64)
    assert confirm_kernels(npu, shape).warnings == []


def test_the_cache_is_born_nz_and_never_held_twice(npu, torch_npu):
    shape = shape_for(npu, block_size=128)
    counters.reset()
    before = counters.snapshot()["memory_allocated"]
    cache = allocate_layer(npu, shape, 10)
    counts = counters.snapshot()
    assert [torch_npu.get_npu_format(blocks) for blocks in cache] == [29, 29]
    assert cache.key.shape == (10, 8, 128, 16)
    assert counts["peak_memory"] - before == 10 * bytes_per_block(shape)
    assert counts["format_conversions"] == 0
    assert "npu_format_cast" not in counts["launches"]


def test_a_card_of_another_kind_is_refused_by_name(npu, a2):
    with pytest.raises(OverlayError, match=r"Card 0 is an Ascend910B3.*set up for an Ascend 310P"):
        npu.open(0)


def test_a_card_that_is_not_there_is_refused(npu):
    with pytest.raises(OverlayError, match="needs card 8, and torch_npu sees 8"):
        npu.open(8)
