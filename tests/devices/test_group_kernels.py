"""The kernels for weights by group, at the sizes that tensor parallelism leaves."""

import pytest
import torch

from ascend_overlay.devices.ops.quantized import draw_product
from ascend_overlay.devices.ops.quantized_experts import GroupedShape
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import GroupRowShape, Scheme
from ascend_overlay.devices.verification.confirm import largest_error, run_trial
from tests.devices.shapes import OPS, candidates


@pytest.mark.parametrize("role", ["w4a16_linear", "w8a16_by_group_linear"])
@pytest.mark.parametrize(("width", "group_size"), [(96, 32), (48, 48)])
def test_a_linear_layer_whose_outputs_fill_no_whole_words(device, role, width, group_size):
    shape = GroupRowShape(dtype := device.dtypes[0], width, group_size)
    samples = Samples(device, dtype)
    x, matrix, expected = draw_product(samples, Scheme(role), 3, width, 10, group_size)
    offered = candidates(device, role, shape)
    assert len(offered) == (1 if device.is_host else 2)
    for _, (prepack, apply), _ in offered:
        found = apply(samples.put(x), prepack(matrix.to(device.torch_device)))
        assert largest_error([(found, expected)]) <= OPS[role].tolerance(shape)


@pytest.mark.parametrize(
    ("role", "sizes", "is_offered"),
    [
        ("w4a8_by_group_experts", (512, 64, 256), True),
        ("w4a8_by_group_experts", (128, 64, 128), True),  # half a group
        ("w4a8_by_group_experts", (512, 64, 128), False),
        ("w4a16_experts", (512, 64, 32), True),
        ("w4a16_experts", (48, 64, 48), True),
        ("w4a16_experts", (512, 60, 128), False),
    ],
)
def test_the_a2s_experts(a2, role, sizes, is_offered):
    op, shape = OPS[role], GroupedShape(torch.float16, 4, *sizes)
    assert a2.uses(op, shape) == is_offered
    for each in a2.candidates(op, shape):
        assert largest_error(run_trial(a2, op, shape, each.kernel)) <= op.tolerance(shape)


def _matmul(torch_npu, weight, groups, size):
    scale, offset = (torch.full((groups, 8), x).half().npu() for x in (0.5, 3))
    x = torch.ones(1, len(weight)).half().npu()
    return torch_npu.npu_weight_quant_batchmatmul(
        x, weight.npu(), scale, offset, antiquant_group_size=size
    )


def test_the_simulator_adds_the_offset_to_signed_int4(torch_npu, a2_chip):
    weight = torch.full((64, 1), 0x7F8, dtype=torch.int32)  # -8, -1, 7, and zeros
    assert _matmul(torch_npu, weight, 2, 32)[0, :4].tolist() == [-160, 64, 320, 96]


@pytest.mark.parametrize(
    ("weight", "groups", "size", "expected"),
    [
        (torch.ones(64, 1, dtype=torch.int32), 2, 32, "takes no int4"),
        (torch.ones(64, 8, dtype=torch.int8), 4, 16, "multiple of 32"),
        (torch.ones(64, 8, dtype=torch.int8), 1, 64, "below k"),
        (torch.ones(64, 8, dtype=torch.int8), 4, 32, r"must have shape \[2, 8\]"),
    ],
)
def test_what_the_310p_refuses(torch_npu, weight, groups, size, expected):
    with pytest.raises(RuntimeError, match=expected):
        _matmul(torch_npu, weight, groups, size)
