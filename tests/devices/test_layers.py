"""The kernels for Gemma's norm and for the rotary embeddings."""

import pytest
import torch

from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.devices.ops.mrope import MROPE, RopeShape
from ascend_overlay.devices.ops.norm import GEMMA_RMS_NORM
from ascend_overlay.devices.ops.rotary import ROTARY
from ascend_overlay.devices.shapes import AttentionShape, RowShape
from ascend_overlay.devices.verification.confirm import KernelResolver, largest_error, run_trial
from ascend_overlay.simulator import counters
from tests.devices.shapes import candidates

QWEN3_5 = RopeShape(torch.bfloat16, 4, 2, 256, 64, sections=(11, 11, 10), interleaved=True)
ROPES = {
    "qwen3.5": QWEN3_5,
    "qwen3-next": RopeShape(torch.bfloat16, 4, 2, 256, 64),
    "qwen2.5-vl": RopeShape(torch.bfloat16, 4, 1, 128, 128, sections=(16, 24, 24)),
    "qwen3-vl": RopeShape(torch.bfloat16, 4, 2, 128, 128, True, (24, 20, 20), interleaved=True),
    "adjacent": RopeShape(torch.bfloat16, 2, 2, 128, 128, is_neox=False),
    "adjacent-partial": RopeShape(torch.bfloat16, 1, 1, 128, 64, is_neox=False),
    "other-sections": RopeShape(torch.bfloat16, 2, 1, 64, 64, True, (14, 12, 6), interleaved=True),
    "unaligned": RopeShape(torch.bfloat16, 2, 1, 80, 20),
}


@pytest.mark.parametrize("name", ROPES)
def test_every_rotary_kernel_agrees_and_is_offered_within_its_limits(device, name):
    shape = ROPES[name]._replace(dtype=device.dtypes[0])
    offered = candidates(device, "mrope", shape)
    for candidate in offered:
        error = largest_error(run_trial(device, MROPE, shape, candidate.kernel))
        assert error <= TOLERANCE[shape.dtype], candidate.name
    has_operator = device.name == "Ascend A2/A3" and name not in ("other-sections", "unaligned")
    assert [each.name for each in offered] == ["npu_mrope"] * has_operator + ["torch"]


@pytest.mark.parametrize("is_neox", [True, False])
def test_a_lone_token_with_one_head_is_rotated_as_among_others(device, is_neox):
    shape = RopeShape(device.dtypes[0], 1, 1, 256, 64, is_neox)
    heads, table = (torch.randn(4, size).to(shape.dtype) for size in (256, 64))

    def first_query(prepare, count):
        tensors = torch.arange(count) + 1, table, heads[:count], heads[:count]
        positions, cache, query, key = (x.to(device.torch_device, copy=True) for x in tensors)
        return prepare(positions, cache)(query, key)[0][0].cpu()

    for _, prepare, _ in candidates(device, "mrope", shape):
        torch.testing.assert_close(first_query(prepare, 1), first_query(prepare, 3))


@pytest.mark.parametrize(("chip", "most"), [("npu", 5), ("a2", 1)])
def test_a_layer_rotates_part_of_each_head_in_few_launches(request, chip, most):
    device = request.getfixturevalue(chip)
    shape = QWEN3_5._replace(dtype=device.dtypes[0])
    query, key, table = (
        torch.ones(size, dtype=shape.dtype).npu() for size in ((3, 1024), (3, 512), (9, 64))
    )
    prepare = KernelResolver(device).resolve(MROPE, shape)
    rotate = prepare(torch.arange(9, dtype=torch.int32).view(3, 3).npu(), table)
    counters.reset()
    rotate(query, key)
    assert sum(counters.snapshot()["launches"].values()) == most


@pytest.mark.parametrize(
    ("chip", "heads", "kernel"),
    [
        ("a2", 68, "npu_apply_rotary_pos_emb"),
        ("a2", 69, "npu_rotary_mul"),
        ("npu", 196, "npu_apply_rotary_pos_emb"),
        ("npu", 197, "torch"),
    ],
)
def test_too_many_heads_for_the_fused_rotary_get_another_kernel(request, chip, heads, kernel):
    resolver = KernelResolver(request.getfixturevalue(chip))
    resolver.resolve(ROTARY, AttentionShape(resolver.device.dtypes[0], heads, 8, 128))
    assert (resolver.names(), resolver.warnings) == ({"rotary": kernel}, [])


def test_gemmas_norm_leaves_its_weight_as_it_was_loaded(device):
    for dtype in device.dtypes:
        shape = RowShape(dtype, 64)
        for candidate in candidates(device, "gemma_rms_norm", shape):
            outcome = run_trial(device, GEMMA_RMS_NORM, shape, candidate.kernel)
            assert largest_error(outcome) <= TOLERANCE[dtype], candidate.name
            weight = torch.full((64,), 0.5, dtype=dtype, device=device.torch_device)
            candidate.kernel(weight, 1e-6).norm(weight[None].clone())
            assert (weight.cpu() == 0.5).all()


def test_gemmas_norm_keeps_a_weight_that_bfloat16_would_lose_beside_1(a2):
    x, weight = torch.randn(200, 64).bfloat16(), torch.full((64,), 3e-3).bfloat16()
    plain = torch.rms_norm(x.float(), [64], eps=1e-6)
    assert (weight + 1 == 1).all()
    for candidate in candidates(a2, "gemma_rms_norm", RowShape(torch.bfloat16, 64)):
        found = candidate.kernel(weight.npu(), 1e-6).norm(x.npu()).cpu()
        assert (found / plain).nanmean() == pytest.approx(1.003, abs=5e-4), candidate.name


@pytest.mark.parametrize("fault", ["missing_ops", "wrong_ops"])
@pytest.mark.parametrize(
    ("chip", "op", "shape", "operator"),
    [
        ("a2", MROPE, QWEN3_5, "npu_mrope"),
        ("a2", ROTARY, AttentionShape(torch.bfloat16, 2, 1, 256), "npu_rotary_mul"),
        ("a2", GEMMA_RMS_NORM, RowShape(torch.bfloat16, 64), "npu_gemma_rms_norm"),
        ("npu", GEMMA_RMS_NORM, RowShape(torch.float16, 64), "npu_add_rms_norm"),
    ],
)
def test_a_faulty_operator_gives_way(request, change_settings, chip, op, shape, operator, fault):
    resolver = KernelResolver(request.getfixturevalue(chip))
    change_settings(**{fault: frozenset([operator])})
    resolver.resolve(op, shape)
    assert resolver.names()[op.role] == "torch"
    assert operator in resolver.warnings[0]
