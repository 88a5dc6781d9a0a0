import numpy as np
import pytest
import torch

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import AttentionInputs
from ascend_overlay.devices.shapes import RowShape, Scheme
from ascend_overlay.devices.verification.confirm import KernelResolver, largest_error, run_trial
from ascend_overlay.errors import OverlayError
from ascend_overlay.kv_cache.allocation import allocate_layer
from ascend_overlay.kv_cache.layout import block_bytes
from ascend_overlay.runner.attention.paged_metadata import AttentionMetadata, PagedKernels
from ascend_overlay.simulator import counters
from tests.devices.shapes import HIDDEN_SIZE, OPS, candidates, confirm, shape_for


@pytest.mark.parametrize("head_size", range(16, 257, 16))
def test_the_default_block_size_suits_every_kernel(npu, head_size):
    block_size = npu.default_block_size(head_size)
    sizes = {"head_size": head_size, "block_size": block_size, "num_heads": 2}
    npu.check_attention(shape_for(npu, **sizes))
    assert block_size == (128 if head_size <= 128 else 64)
    assert confirm(npu, **sizes).warnings == []


def test_the_cache_is_born_nz_and_never_held_twice(npu, torch_npu):
    shape = shape_for(npu, block_size=128)
    counters.reset()
    before = counters.snapshot()["memory_allocated"]
    cache = allocate_layer(npu, (shape.page,) * 2, 10)
    counts = counters.snapshot()
    assert [torch_npu.get_npu_format(blocks) for blocks in cache] == [29, 29]
    assert cache[0].shape == (10, 8, 128, 16)
    assert counts["peak_memory"] - before == 10 * block_bytes((shape.page,) * 2)
    assert counts["format_conversions"] == 0
    assert "npu_format_cast" not in counts["launches"]


def test_plain_torch_converts_no_cache_unless_the_block_copy_fails_too(npu, torch_npu, monkeypatch):
    for name in "_npu_reshape_and_cache", "_npu_paged_attention":
        monkeypatch.delattr(torch_npu, name)
    shape = shape_for(npu)

    def conversions():
        kernels = PagedKernels(KernelResolver(npu), shape)
        cache = allocate_layer(npu, (shape.page,) * 2, 4, kernels.blocks)
        rows = torch.ones(1, 2, 64).half().npu()
        batch = Batch(np.array([1]), np.array([18]), np.array([[3, 1]]), shape.block_size)
        counters.reset()
        inputs = AttentionInputs(rows, rows, rows, rows.clone(), cache, 1.0)
        AttentionMetadata(npu, batch, np.array([17])).run(kernels, inputs)
        return counters.snapshot()["format_conversions"]

    assert conversions() == 0
    monkeypatch.delattr(torch_npu, "npu_change_data_ptr")
    assert conversions() > 0


def test_a_card_of_another_kind_is_refused_by_name(npu, a2):
    with pytest.raises(OverlayError, match=r"Card 0 is an Ascend910B3.*set up for an Ascend 310P"):
        npu.open(0)


def test_a_card_that_is_not_there_is_refused(npu):
    with pytest.raises(OverlayError, match="needs card 8, and torch_npu sees 8"):
        npu.open(8)


def test_a_refused_capture_leaves_the_model_on_its_stream(npu, change_settings):
    change_settings(missing_ops={"NPUGraph"})
    before = torch.npu.current_stream()
    with pytest.raises(RuntimeError, match="cannot capture"):
        npu.graph_capturer()(lambda: torch.ones(1, device="npu"))
    assert torch.npu.current_stream() == before


@pytest.mark.parametrize("scheme", [Scheme.STATIC, Scheme.DYNAMIC, Scheme.WEIGHT_ONLY, Scheme.INT4])
def test_a_graph_holds_every_quantized_linear_layer(npu, scheme):
    op, shape = OPS[scheme], RowShape(torch.float16, HIDDEN_SIZE)
    kernel = candidates(npu, scheme, shape)[0].kernel

    def replayed(x, matrix):
        graph = npu.graph_capturer()(lambda: kernel.apply(x, matrix))
        graph.replay()
        return graph.result

    outcome = run_trial(npu, op, shape, kernel._replace(apply=replayed))
    assert largest_error(outcome) <= op.tolerance(shape)
