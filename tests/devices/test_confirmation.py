"""No kernel is used before it has agreed with the reference."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.devices.ops import activation
from ascend_overlay.devices.ops.attention import CHUNKED_PREFILL, compare_paged
from ascend_overlay.devices.ops.norm import ADD_RMS_NORM, RMS_NORM
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.devices.verification.confirm import KernelResolver, largest_error
from ascend_overlay.errors import OverlayError
from tests.devices.shapes import confirm, shape_for

BEST = {
    "linear": "nz_matmul",
    "rms_norm": "npu_rms_norm",
    "add_rms_norm": "npu_add_rms_norm",
    "swiglu": "npu_swiglu",
    "rotary": "npu_apply_rotary_pos_emb",
    "row_max_abs": "linalg_vector_norm",
    "blocks": "copy_memory_",
    "write_cache": "_npu_reshape_and_cache",
    "decode": "_npu_paged_attention",
    "prefill": "_npu_flash_attention_v3",
    "chunked_prefill": "_npu_paged_attention_splitfuse_v2",
    "long_prefill": "_npu_flash_attention_v3",
}
NEXT = {"prefill": "_npu_flash_attention", "chunked_prefill": "_npu_paged_attention_splitfuse"}
OPERATOR_ROLES = [r for r in BEST if r not in ("linear", "row_max_abs", "blocks", "long_prefill")]


def test_a_sound_card_gets_its_best_kernels(npu):
    confirmed = confirm(npu, block_size=128)
    assert (confirmed.names(), confirmed.warnings) == (BEST, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_host_confirms_each_of_its_dtypes(cpu, dtype):
    assert confirm(cpu, dtype=dtype).warnings == []


def test_each_operator_is_confirmed_once_at_each_shape(npu):
    trials = Counter()

    def counted(op):
        def trial(samples, shape, kernel):
            trials[op.role, shape.width] += 1
            return op.trial(samples, shape, kernel)

        return replace(op, trial=trial)

    resolver, ops = KernelResolver(npu), [counted(RMS_NORM), counted(ADD_RMS_NORM)]
    asked = [(op, width) for op in ops for width in (64, 128)]
    first, again = (
        [resolver.resolve(op, RowShape(torch.float16, width)) for op, width in asked]
        for _ in range(2)
    )
    assert first == again
    assert trials == {(op.role, width): 1 for op, width in asked}


def test_two_head_sizes_each_get_a_kernel_for_their_size(npu):
    """With blocks of 64, splitfuse_v2 is causal at a head size of 256, and not at 64."""
    resolver = KernelResolver(npu)
    shapes = [
        shape_for(npu, num_heads=1, num_kv_heads=1, head_size=size, block_size=64)
        for size in (256, 64)
    ]
    kernels = [resolver.resolve(CHUNKED_PREFILL, shape) for shape in shapes]
    assert resolver.names()["chunked_prefill"].split("|") == [
        BEST["chunked_prefill"],
        NEXT["chunked_prefill"],
    ]
    assert resolver.warnings == []
    for shape, kernel in zip(shapes, kernels, strict=True):
        outcome = compare_paged(Samples(npu, shape.dtype), shape, kernel, [200], [2300])
        assert largest_error(outcome) <= TOLERANCE[shape.dtype]


def _assert_gave_way(npu, role, fault):
    confirmed = confirm(npu, block_size=128)
    changes = {role: NEXT.get(role, "torch")}
    if role == "prefill":
        changes["long_prefill"] = BEST["chunked_prefill"]
    assert confirmed.names() == BEST | changes
    assert [f"{BEST[role]} {fault}" in each for each in confirmed.warnings] == [True] * len(changes)


@pytest.mark.parametrize("role", OPERATOR_ROLES)
def test_a_kernel_that_raises_gives_way(npu, change_settings, role):
    change_settings(missing_ops=frozenset([BEST[role]]))
    _assert_gave_way(npu, role, "raised")


@pytest.mark.parametrize("role", OPERATOR_ROLES)
def test_a_kernel_that_is_absent_gives_way(npu, torch_npu, monkeypatch, role):
    monkeypatch.delattr(torch_npu, BEST[role])
    _assert_gave_way(npu, role, "raised AttributeError")


@pytest.mark.parametrize("role", OPERATOR_ROLES)
def test_a_kernel_that_is_slightly_wrong_gives_way(npu, torch_npu, monkeypatch, role):
    sound = getattr(torch_npu, BEST[role])

    def wrong(*args, **kwargs):
        if "scale_value" in kwargs:
            return sound(**kwargs | {"scale_value": kwargs["scale_value"] * 1.05})
        if role == "write_cache":
            return sound(**kwargs | {"value": kwargs["value"] * 1.05})
        position = {"rms_norm": 1, "add_rms_norm": 2, "swiglu": 0, "rotary": 3}[role]
        return sound(*(arg * 1.05 if i == position else arg for i, arg in enumerate(args)))

    monkeypatch.setattr(torch_npu, BEST[role], wrong)
    _assert_gave_way(npu, role, "is off by")


@pytest.mark.parametrize(
    ("role", "operator"),
    [("chunked_prefill", BEST["chunked_prefill"]), ("windowed", NEXT["chunked_prefill"])],
)
def test_a_kernel_that_is_wrong_only_for_long_queries_gives_way(
    npu, change_settings, role, operator
):
    change_settings(wrong_ops=frozenset([f"{operator}:long"]))
    confirmed = confirm(npu, block_size=128 if role == "chunked_prefill" else 16, window=64)
    assert confirmed.names()[role] != operator


def test_with_no_kernel_left_start_up_stops(npu, change_settings, monkeypatch):
    change_settings(missing_ops=frozenset(["npu_swiglu"]))
    monkeypatch.setattr(activation, "native_swiglu", lambda x: x.chunk(2, -1)[0] * torch.nan)
    with pytest.raises(OverlayError, match=r"No swiglu kernel.*npu_swiglu raised.*torch is off"):
        confirm(npu, block_size=128)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_a2_tries_what_is_not_documented_and_falls_back(a2, dtype):
    def attention(head_size):
        names = confirm(a2, dtype=dtype, head_size=head_size, block_size=128).names()
        return names["decode"], names["prefill"], names["chunked_prefill"]

    fused = "npu_fused_infer_attention_score"
    assert attention(128) == ("_npu_paged_attention", fused, fused)
    assert attention(64) == ("_npu_paged_attention", f"{fused} (padded)", "torch")


@pytest.mark.parametrize("role", OPERATOR_ROLES)
def test_a_kernel_that_misses_one_tile_gives_way(npu, change_settings, role):
    change_settings(wrong_ops=frozenset([BEST[role]]))
    _assert_gave_way(npu, role, "is off by")


@pytest.mark.parametrize(
    "operator",
    [
        *(BEST[role] for role in OPERATOR_ROLES[:6]),
        "npu_scatter_pa_kv_cache",
        "npu_fused_infer_attention_score",
    ],
)
def test_bfloat16s_tolerance_does_not_hide_a_missed_tile(a2, change_settings, operator):
    change_settings(
        wrong_ops=frozenset([operator]), missing_ops=frozenset({BEST["write_cache"]} - {operator})
    )
    confirmed = confirm(a2, head_size=128, block_size=128)
    assert operator not in confirmed.names().values()
    assert f"{operator} is off by" in "".join(confirmed.warnings)
