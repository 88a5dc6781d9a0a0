"""Trials must reach the code paths and layouts that serving does."""

import pytest
import torch

from ascend_overlay.devices.ops.mrope import RopeShape
from ascend_overlay.devices.shapes import MLAShape
from ascend_overlay.devices.verification.confirm import largest_error, run_trial
from tests.devices.shapes import OPS, candidates, model_for, shape_for


def _passes(device, role, shape, kernel):
    op = OPS[role]
    return largest_error(run_trial(device, op, shape, kernel)) <= op.tolerance(shape)


def _mla(device, **changes):
    sizes = {"num_heads": 2, "rank": 32, "rope_size": 16, "nope_size": 16, "value_size": 16}
    return MLAShape(dtype=device.dtypes[0], block_size=128, **sizes, **changes)


@pytest.mark.parametrize(
    ("role", "make_shape", "changes"),
    [
        ("decode", shape_for, {}),
        ("int8_decode", shape_for, {}),
        ("windowed_decode", shape_for, {"window": 2048}),
        ("latent_decode", _mla, {}),
        ("int8_latent_decode", _mla, {"int8_cache": True}),
        ("sparse_attention", _mla, {"top_k": 128}),
    ],
)
def test_a_decode_kernel_that_fails_on_a_split_context_is_rejected(a2, role, make_shape, changes):
    shape = make_shape(a2, **changes)
    sound = candidates(a2, role, shape)[-1].kernel

    def faulty(batch):
        if len(batch) == 1 and batch.context_lens[0] >= 2048:
            return lambda inputs: torch.zeros_like(inputs[0])
        return sound(batch)

    assert _passes(a2, role, shape, sound)
    assert not _passes(a2, role, shape, faulty)


def _ignoring_strides(kernel):
    def faulty(x, *others):
        return kernel(x.as_strided(x.shape, torch.empty(x.shape).stride()), *others)

    return faulty


@pytest.mark.parametrize("role", ["rotary", "rms_norm"])
def test_a_kernel_that_ignores_the_querys_strides_is_rejected(a2, role):
    shape = OPS[role].selftest_shape(model_for(a2))
    sound = candidates(a2, role, shape)[0].kernel
    assert _passes(a2, role, shape, sound)
    assert not _passes(a2, role, shape, _ignoring_strides(sound))


def test_an_mrope_kernel_that_ignores_strides_is_rejected(a2):
    shape = RopeShape(a2.dtypes[0], 4, 1, 128, 128, sections=(16, 24, 24))
    sound = candidates(a2, "mrope", shape)[0].kernel
    assert _passes(a2, "mrope", shape, sound)
    assert not _passes(a2, "mrope", shape, lambda *step: _ignoring_strides(sound(*step)))
