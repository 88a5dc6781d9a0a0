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


def test_another_chip_is_refused_by_name(npu, torch_npu, monkeypatch):
    monkeypatch.setattr(torch_npu.npu, "get_soc_version", lambda: 223)
    monkeypatch.setattr(torch_npu.npu, "get_device_name", lambda index: "Ascend910B3")
    with pytest.raises(OverlayError, match=r"Ascend910B3 \(SoC version 223\).*not supported yet"):
        npu.open(0)
