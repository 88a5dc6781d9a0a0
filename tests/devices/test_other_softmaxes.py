"""Each candidate for sinks, soft caps, two-way attention and other experts, on random batches."""

from functools import partial

import numpy as np
import pytest

from ascend_overlay.devices.ops.activation import GatedShape
from ascend_overlay.devices.ops.attention import compare_paged
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import GPT_OSS_SWIGLU, SILU, Activation, MoEShape
from ascend_overlay.devices.verification.confirm import largest_error, run_trial
from tests.devices.shapes import OPS, candidates, shape_for
from tests.devices.test_attention_in_graphs import BLOCK, Replaying

SOFTMAXES = {"sink": {"has_sinks": True}, "capped": {"soft_cap": 1.5, "has_sinks": True}}
ACTIVATIONS = [
    GPT_OSS_SWIGLU,
    Activation(limit=2.0),
    Activation("gelu"),
    Activation("gelu_tanh"),
]


def _agrees(device, shape, kernel, queries, contexts, **options):
    samples = Samples(device, shape.dtype)
    found = compare_paged(samples, shape, kernel, queries, contexts, window=shape.window, **options)
    return largest_error(found) <= OPS["decode"].tolerance(shape)


def _passes(device, role, shape, kernel):
    return largest_error(run_trial(device, OPS[role], shape, kernel)) <= OPS[role].tolerance(shape)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("kind", SOFTMAXES)
def test_any_batch_and_replayed_decodes(device, kind, window):
    shape = shape_for(device, block_size=BLOCK, window=window, **SOFTMAXES[kind])
    contexts = np.random.default_rng(0).integers(1, 400, 5).tolist()
    queries = [1, contexts[1], *(max(length // 3, 1) for length in contexts[2:])]
    for candidate in candidates(device, f"{kind}_attention", shape):
        assert _agrees(device, shape, candidate.kernel, queries, contexts), candidate.name
    replayable = candidates(device, f"{kind}_decode", shape)[:-1]
    assert bool(replayable) == device.replays_graphs
    for candidate in replayable:
        kernel = Replaying(device, candidate.kernel)
        assert _agrees(device, shape, kernel, [1] * 5, contexts), candidate.name


@pytest.mark.parametrize("window", [None, 3, 100])
def test_a_picture_sees_all_of_itself_and_the_window_before(device, window):
    shape = shape_for(device, head_size=128, block_size=48, window=window)
    for candidate in candidates(device, "two_way", shape):
        for length, context in (2, 2), (30, 200), (300, 311):  # plain torch cuts the last in two
            agrees = _agrees(device, shape, candidate.kernel, [length], [context], causal=False)
            assert agrees, (candidate.name, length)


@pytest.mark.parametrize(
    ("role", "changes"),
    [
        ("sink_attention", {"has_sinks": True}),
        ("sink_decode", {"has_sinks": True, "window": 128}),
        ("two_way", {"window": 1024}),
    ],
)
def test_the_trial_rejects_plain_causal_attention(a2, role, changes):
    shape = shape_for(a2, head_size=128, block_size=BLOCK, **changes)
    plain = candidates(a2, "windowed", shape._replace(has_sinks=False))[0].kernel

    def causal(batch):
        return plain(type(batch)(**vars(batch) | {"causal": True}))

    assert _passes(a2, role, shape, candidates(a2, role, shape)[0].kernel)
    assert not _passes(a2, role, shape, causal)


@pytest.mark.parametrize("role", ["two_way", "int8_decode", "capped_attention"])
def test_no_operator_is_offered_for_a_soft_cap_that_its_trial_would_not_show(a2, role):
    shape = shape_for(a2, head_size=128, block_size=BLOCK, soft_cap=50.0)
    assert [each.name for each in candidates(a2, role, shape)] == ["torch"]


@pytest.mark.parametrize(("head_size", "block_size"), [(64, 512), (128, 32), (512, 256)])
@pytest.mark.parametrize("role", ["decode", "windowed_decode"])
def test_the_a2s_first_decode_takes_the_block_size(a2, role, head_size, block_size):
    window = 40 if role == "windowed_decode" else None
    shape = shape_for(a2, head_size=head_size, block_size=block_size, window=window)
    first = candidates(a2, role, shape)[0]
    assert first.name != "torch"
    assert _agrees(a2, shape, first.kernel, [1, 1], [block_size, block_size + 9])


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_experts_with_biases_and_each_activation(device, activation):
    shape = MoEShape(device.dtypes[0], 64, 4, 2, 32, activation=activation, has_bias=True)
    for role, sizes in ("biased_experts", shape), ("gated_activation", GatedShape.of(shape)):
        for candidate in candidates(device, role, sizes):
            assert _passes(device, role, sizes, candidate.kernel), candidate.name


@pytest.mark.parametrize(
    "wrong",
    [SILU, *(GPT_OSS_SWIGLU._replace(**{x: y}) for x, y in [("limit", 99.0), ("alpha", 1.0)])],
    ids=str,
)
def test_the_trial_rejects_another_activation(a2, wrong):
    shape = GatedShape(a2.dtypes[0], 64, GPT_OSS_SWIGLU)
    kernel = candidates(a2, "gated_activation", shape._replace(activation=wrong))[0].kernel
    assert not _passes(a2, "gated_activation", shape, kernel)


def test_the_trial_rejects_experts_that_drop_their_biases(a2):
    shape = MoEShape(a2.dtypes[0], 64, 4, 2, 32, activation=GPT_OSS_SWIGLU, has_bias=True)
    sound = candidates(a2, "biased_experts", shape)[0].kernel

    def without(dropped, *arguments, biases):
        kept = [bias * (place != dropped) for place, bias in enumerate(biases)]
        return sound.run(*arguments, biases=kept)

    for dropped in 0, 1, None:
        kernel = sound._replace(run=partial(without, dropped))
        assert _passes(a2, "biased_experts", shape, kernel) == (dropped is None)
