"""Every candidate for routers, quantized experts and linear layers, and norms that quantize."""

import pytest
import torch

from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.devices.native.moe import Groups, Routing
from ascend_overlay.devices.ops.moe_router import RouterShape
from ascend_overlay.devices.ops.quantized import draw_product
from ascend_overlay.devices.ops.quantized_experts import GroupedShape, stack
from ascend_overlay.devices.ops.quantized_norm import NormWeights, QuantNormShape
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import MoEShape, RowShape, Scheme
from ascend_overlay.devices.verification.confirm import KernelResolver, largest_error, run_trial
from ascend_overlay.simulator import counters
from tests.devices.shapes import OPS, candidates

HALF = torch.float16
SOFTMAX, GENERAL = "npu_moe_gating_top_k_softmax", "npu_moe_gating_top_k"
DEQUANT, GROUPED = "npu_quant_grouped_matmul_dequant", "npu_grouped_matmul"
# Published models' numbers of experts, routings and biases, and the A2's first choice for each.
ROUTERS = {
    "qwen2-moe": (60, Routing(4, False, False), False, SOFTMAX),
    "qwen3-moe": (128, Routing(8, False, True), False, SOFTMAX),
    "qwen3-next": (512, Routing(10, False, True), False, SOFTMAX),
    "every expert": (2, Routing(2, False, True), False, SOFTMAX),
    "deepseek-v2": (160, Routing(6, False, False, 16.0, 8, 3), False, GENERAL),
    "deepseek-v3": (256, Routing(8, True, True, 2.5, 8, 4), True, GENERAL),
    "one group": (384, Routing(8, True, True, 2.8), True, GENERAL),
    "a sigmoid that is not renormalized": (16, Routing(2, True, False), True, "torch"),
    "groups of two": (16, Routing(2, True, True, 1.0, 8, 4), True, "torch"),
    "too many padded groups": (512, Routing(8, True, True, 1.0, 128, 4), True, "torch"),
}


def _names_that_agree(device, role, shape):
    op, offered = OPS[role], candidates(device, role, shape)
    for name, kernel, _ in offered:
        assert largest_error(run_trial(device, op, shape, kernel)) <= op.tolerance(shape), name
    return [candidate.name for candidate in offered]


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_routers(device, router):
    *sizes, on_a2 = router
    first, *_ = _names_that_agree(device, "router", RouterShape(device.dtypes[0], *sizes))
    on_310p = SOFTMAX if on_a2 == SOFTMAX else "torch"
    assert first == {"a2": on_a2, "310p": on_310p}.get(getattr(device, "chip", None), "torch")


def test_the_310p_routes_what_its_operator_refuses_in_plain_torch(npu):
    shape = RouterShape(HALF, 8, Routing(2, False, False), False)
    route = candidates(npu, "router", shape)[0].kernel
    for num_tokens, dtype, launches in (1024, HALF, 1), (1025, HALF, 0), (3, torch.float32, 0):
        counters.reset()
        _, ids = route(torch.arange(8).repeat(num_tokens, 1).to(dtype).npu(), None)
        assert ids.cpu().unique(dim=0).tolist() == [[7, 6]]
        assert counters.snapshot()["launches"].get(SOFTMAX, 0) == launches


@pytest.mark.parametrize("sizes", [(48, 32), (256, 96), (768, 2048), (24, 10)])
@pytest.mark.parametrize("role", ["static", "dynamic", "weight_only", "int4"])
def test_quantized_experts(device, role, sizes):
    for dtype in device.dtypes[:2]:
        _names_that_agree(device, f"{role}_experts", GroupedShape(dtype, 4, *sizes))


@pytest.mark.parametrize(
    ("role", "sizes", "expected"),
    [
        ("dynamic_experts_swiglu", (4, 64, 10240), ["npu_grouped_matmul_swiglu_quant"]),
        ("dynamic_experts_swiglu", (4, 64, 10272), []),
        ("dynamic_experts_swiglu", (4, 64, 48), []),
        ("dynamic_experts", (1025, 64, 64), []),
        ("int4_experts", (4, 18432 + 256, 64), []),
    ],
)
def test_the_a2_offers_no_grouped_matmul_beyond_its_limits(a2, role, sizes, expected):
    assert _names_that_agree(a2, role, GroupedShape(HALF, *sizes)) == [*expected, "torch"]


@pytest.mark.parametrize(("num_inputs", "num_outputs"), [(256, 8), (896, 2), (40, 50), (29440, 8)])
def test_the_a2_pads_an_int4_matrix_to_its_operators_sizes(a2, num_inputs, num_outputs):
    samples = Samples(a2, HALF)
    x, matrix, expected = draw_product(samples, Scheme.INT4, 3, num_inputs, num_outputs)
    packed = candidates(a2, "int4_linear", RowShape(HALF, num_inputs))[:-2]
    assert ["packed int4" in each.name for each in packed] == [True] * (1 + (num_inputs < 18432))
    for _, kernel, _ in packed:
        found = kernel.apply(samples.put(x), kernel.prepack(matrix.to(a2.torch_device)))
        assert largest_error([(found, expected)]) < 1e-3


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("role", ["add_rms_norm_quant", "add_rms_norm_dynamic_quant"])
def test_norms_that_quantize(device, role, has_bias):
    for dtype in device.dtypes[:2]:
        _names_that_agree(device, role, QuantNormShape(dtype, 96, has_bias))


def test_a_fixed_range_hides_no_nan_after_a_fused_norm(a2):
    samples, shape = Samples(a2, torch.bfloat16), QuantNormShape(torch.bfloat16, 64, False)
    x, matrix, _ = draw_product(samples, Scheme.STATIC, 2, 64, 16)
    x[0, 5], matrix = torch.nan, matrix.to(a2.torch_device)
    input_range = QuantParams(matrix.input_scale, matrix.input_offset)
    weights = NormWeights(samples.put(torch.ones(64)), None, 1e-6, input_range)
    norm = candidates(a2, "add_rms_norm_quant", shape)[0].kernel(weights)
    rows, _ = norm(samples.put(x), samples.put(torch.ones(2, 64)))
    for _, linear, _ in candidates(a2, "static_linear", RowShape(shape.dtype, 64)):
        assert linear.apply(rows, linear.prepack(matrix)).cpu().isnan().all(1).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("chip", "scheme"),
    [
        *(("npu", scheme) for scheme in (Scheme.STATIC, Scheme.DYNAMIC)),
        *(("a2", s) for s in (Scheme.STATIC, Scheme.DYNAMIC, Scheme.WEIGHT_ONLY, Scheme.INT4)),
    ],
)
def test_a_replay_follows_other_groups_and_reads_only_their_weights(request, chip, scheme):
    device = request.getfixturevalue(chip)
    samples, role = Samples(device, HALF), scheme.replace("linear", "experts")
    inputs, matrices, results = zip(
        *(draw_product(samples, scheme, 1, 512, 512) for _ in range(8)), strict=True
    )
    kernel = candidates(device, role, GroupedShape(HALF, 8, 512, 512))[0].kernel
    prepacked = kernel.prepack(stack(matrices).to(device.torch_device))
    x, counts = samples.put(inputs[0]), samples.move(torch.eye(8, dtype=torch.int64)[0].clone())
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        found = kernel.apply(prepacked, x, Groups(counts, cumulative=False))
    x.copy_(inputs[5])
    counts.copy_(counts.cpu().roll(5))
    counters.reset()
    graph.replay()
    taken = counters.snapshot()
    assert largest_error([(found, results[5])]) < 2e-3
    assert 1 < sum(taken["bytes_read"].values()) / matrices[5].weight.nbytes < 1.2
    assert taken["format_conversions"] == 0


ROWS, PERMUTED = RowShape(HALF, 256), MoEShape(HALF, 64, 4, 2, 32)
DYNAMIC_NORM = "add_rms_norm_dynamic_quant"
PLAIN_ROUTER = RouterShape(HALF, 128, *ROUTERS["qwen3-moe"][1:3])
GROUPED_ROUTER = RouterShape(HALF, 256, *ROUTERS["deepseek-v3"][1:3])
MATRICES, NORM = GroupedShape(HALF, 4, 256, 64), QuantNormShape(HALF, 128, True)


@pytest.mark.parametrize("fault", ["missing_ops", "wrong_ops"])
@pytest.mark.parametrize(
    ("chip", "role", "shape", "operator", "instead", "bars_graphs"),
    [
        ("npu", "router", PLAIN_ROUTER, SOFTMAX, "torch", False),
        ("a2", "router", PLAIN_ROUTER, SOFTMAX, GENERAL, False),
        ("a2", "router", GROUPED_ROUTER, GENERAL, "torch", False),
        ("a2", "permute_tokens", PERMUTED, "npu_moe_init_routing_v2", "torch", False),
        ("npu", "dynamic_linear", ROWS, "npu_dynamic_quant", "npu_quant_matmul", False),
        ("a2", "int4_linear", ROWS, GROUPED, "npu_quant_matmul (packed int4)", False),
        ("npu", "static_experts", MATRICES, DEQUANT, "torch", True),
        ("a2", "int4_experts", MATRICES, GROUPED, "torch", True),
        ("a2", "dynamic_experts_swiglu", MATRICES, f"{GROUPED}_swiglu_quant", "torch", False),
        ("npu", "add_rms_norm_quant", NORM, "npu_add_rms_norm_quant", "torch", False),
        ("a2", DYNAMIC_NORM, NORM, f"npu_{DYNAMIC_NORM}", "torch", False),
    ],
)
def test_a_faulty_operator_gives_way(
    request, change_settings, fault, chip, role, shape, operator, instead, bars_graphs
):
    resolver = KernelResolver(request.getfixturevalue(chip))
    change_settings(**{fault: frozenset([operator])})
    resolver.resolve(OPS[role], shape)
    assert resolver.names()[role] == instead
    assert [f"for {role}, because" in warning for warning in resolver.warnings] == [True]
    assert bool(resolver.roles_that_bar_graphs()) == bars_graphs
