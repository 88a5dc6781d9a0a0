"""The kernels of recurrent layers, beside the recurrence token by token."""

from functools import partial

import numpy as np
import pytest
import torch

from ascend_overlay.devices.kernels import ScanInputs
from ascend_overlay.devices.mamba_batch import StateBatch
from ascend_overlay.devices.native import mamba as native
from ascend_overlay.devices.ops.mamba import compare_convolution, compare_scan
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import MambaShape
from ascend_overlay.devices.verification.confirm import KernelResolver, largest_error
from ascend_overlay.simulator import counters
from tests.devices.shapes import OPS, candidates

DECODE, PREFILL = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"


def _shape(device, **changes):
    dtype = device.dtypes[0]
    return MambaShape(dtype, 2, 4, 32, 16, 4, True, dtype)._replace(**changes)


def _assert_all_agree(device, role, shape, compare, lengths):
    for candidate in candidates(device, role, shape):
        outcome = compare(Samples(device, shape.dtype), shape, candidate.kernel, lengths)
        assert largest_error(outcome) <= OPS[role].tolerance(shape), candidate.name


def _inputs(device, shape, tokens, blocks, **changes):
    key = torch.nn.functional.normalize(torch.randn(tokens, shape.key_heads, shape.key_size), dim=2)
    inputs = ScanInputs(
        query=key,
        key=key,
        value=torch.randn(tokens, shape.value_heads, shape.value_size),
        log_decay=torch.full((tokens, shape.value_heads), -0.1),
        beta=torch.full((tokens, shape.value_heads), 0.5, dtype=shape.dtype),
        states=torch.randn(blocks, shape.value_heads, shape.value_size, shape.key_size),
    )._replace(**changes)
    inputs = inputs._replace(states=inputs.states.to(shape.state_dtype))
    return ScanInputs(*(x if x is None else x.to(device.torch_device, copy=True) for x in inputs))


def _one_request(tokens):
    return StateBatch(np.array([tokens]), np.array([1]), np.array([1]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("delta_rule", [True, False])
def test_every_kernel_follows_the_recurrence(device, monkeypatch, delta_rule, seed):
    monkeypatch.setattr(native, "_MAX_CHUNKS", 3)  # so that a batch takes several runs
    monkeypatch.setattr(native, "_HOST_VALUES", 5000)
    shape = _shape(device, conv_width=2 + seed, delta_rule=delta_rule)
    if seed % 2:
        shape = shape._replace(state_dtype=torch.float32)
    lengths = [*np.random.default_rng(seed).integers(1, 100, 3).tolist(), 1, 64, 65]
    _assert_all_agree(device, "convolve", shape, compare_convolution, lengths)
    _assert_all_agree(device, "convolve", shape, compare_convolution, [1] * 7)
    _assert_all_agree(device, "scan_prefill", shape, compare_scan, lengths)
    _assert_all_agree(device, "scan_decode", shape, compare_scan, [1] * 7)


@pytest.mark.parametrize("length", [2, 7, 8, 16])  # a call of the A2's operator takes 7
@pytest.mark.parametrize("delta_rule", [True, False])
def test_the_state_after_each_draft_is_kept(device, monkeypatch, delta_rule, length):
    monkeypatch.setattr(native, "_HOST_VALUES", 5000)
    shape = _shape(device, delta_rule=delta_rule)
    for role, compare in ("convolve", compare_convolution), ("scan_decode", compare_scan):
        _assert_all_agree(device, role, shape, partial(compare, drafts=True), [length] * 4)


def test_padding_and_what_the_null_block_held_harm_no_request(device):
    """Three rows are a new request, one that moves on, and one that stays. Padding is all NaN."""
    shape = _shape(device)
    sources, blocks = np.array([[0, 1, 3, 0, 0], [4, 2, 3, 0, 0]])
    on_device = device.upload(np.stack((sources, blocks)), torch.int32)
    # The host's numbers are those of another step, as in a graph.
    padded = StateBatch(np.ones(5, int), sources * 0, blocks * 0, on_device)
    alone = StateBatch(np.ones(3, int), sources[:3], blocks[:3])
    for candidate in candidates(device, "scan_decode", shape):
        inputs = _inputs(device, shape, tokens=5, blocks=5)  # too few for one call of the A2's
        states = inputs.states.clone()
        expected = candidate.kernel(alone)(inputs.take(slice(3))._replace(states=states))
        for tensor in (*inputs.take(slice(3, 5))[:-1], inputs.states[0], inputs.states[4]):
            tensor.fill_(torch.nan)
        found = candidate.kernel(padded)(inputs)
        torch.testing.assert_close(found[:3].cpu(), expected.cpu())
        torch.testing.assert_close(inputs.states[1:].cpu(), states[1:].cpu())


def test_a_checkpoint_keeps_its_values_when_its_reader_has_nans(device):
    shape = _shape(device)
    batch = StateBatch(np.array([1]), np.array([1]), np.array([2]))
    for candidate in candidates(device, "scan_decode", shape):
        inputs = _inputs(device, shape, tokens=1, blocks=3)
        checkpoint = inputs.states[1].cpu().clone()
        for tensor in inputs[:-1]:
            tensor.fill_(torch.nan)
        candidate.kernel(batch)(inputs)
        assert torch.equal(inputs.states[1].cpu(), checkpoint)


def test_a_decay_too_weak_for_a_16_bit_state_still_acts(a2):
    """Rounding the decayed state on its own would give it back unchanged."""
    shape = _shape(a2, delta_rule=False)
    states = torch.full((2, 4, 16, 32), 1.5)
    inputs = _inputs(a2, shape, 1, 2, states=states, log_decay=torch.full((1, 4), -1e-3), beta=None)
    native.scan_decode(a2, shape, _one_request(1))(inputs)
    added = inputs.value.cpu()[0, :, :, None] * inputs.key.cpu()[0].repeat_interleave(2, 0)[:, None]
    assert (inputs.states[1].cpu() - added).mean() == pytest.approx(1.5 * (1 - 1e-3), abs=3e-4)


@pytest.mark.parametrize(("role", "tokens"), [("scan_decode", 1), ("scan_prefill", 9)])
@pytest.mark.parametrize(("log_decay", "beta"), [(0.0, 1.0), (-1e4, 0.0), (-1e4, 1.0), (-3.0, 0.5)])
def test_the_a2s_operators_get_only_values_that_they_take(a2, role, tokens, log_decay, beta):
    shape = _shape(a2)
    gates = {"log_decay": torch.full((tokens, 4), log_decay), "beta": torch.full((tokens, 4), beta)}
    results = []
    for candidate in candidates(a2, role, shape):
        torch.manual_seed(0)
        inputs = _inputs(a2, shape, tokens, 2, **gates)
        results.append(candidate.kernel(_one_request(tokens))(inputs).cpu())
    operator, plain = results
    torch.testing.assert_close(operator, plain, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("changes", "decode", "prefill"),
    [
        ({}, DECODE, PREFILL),
        ({"state_dtype": torch.float32}, DECODE, "torch"),
        ({"key_size": 256}, DECODE, "torch"),
        ({"value_heads": 66, "key_size": 16}, DECODE, "torch"),
        ({"max_beta": 2.0}, "torch", "torch"),
        ({"delta_rule": False}, DECODE, "torch"),
        ({"dtype": torch.float16, "state_dtype": torch.float16}, "torch", "torch"),
    ],
)
def test_the_a2s_operators_are_offered_within_their_limits(a2, changes, decode, prefill):
    resolver = KernelResolver(a2)
    for role in "scan_decode", "scan_prefill":
        resolver.resolve(OPS[role], _shape(a2, **changes))
    assert resolver.names() == {"scan_decode": decode, "scan_prefill": prefill}
    assert resolver.warnings == []


@pytest.mark.parametrize("fault", ["missing_ops", "wrong_ops"])
@pytest.mark.parametrize(("role", "operator"), [("scan_decode", DECODE), ("scan_prefill", PREFILL)])
def test_a_faulty_operator_gives_way(a2, change_settings, role, operator, fault):
    change_settings(**{fault: frozenset([operator])})
    resolver = KernelResolver(a2)
    resolver.resolve(OPS[role], _shape(a2))
    assert resolver.names() == {role: "torch"}
    assert operator in resolver.warnings[0]


@pytest.mark.parametrize("wide_states", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(16, 32, 128, 128, 4, True), (1, 128, 128, 64, 4, False)],
    ids=["qwen3.5-9b", "granite-4.0-h-small"],
)
@pytest.mark.parametrize(("chip", "passes"), [("npu", 9), ("a2", 3)])
def test_how_often_a_decode_goes_over_the_states(request, chip, passes, sizes, wide_states):
    device, count = request.getfixturevalue(chip), 4
    dtype = device.dtypes[0]
    shape = MambaShape(dtype, *sizes, state_dtype=torch.float32 if wide_states else dtype)
    inputs = _inputs(device, shape, count, 2 * count, **{} if shape.delta_rule else {"beta": None})
    blocks = np.arange(1, count + 1)
    scan = candidates(device, "scan_decode", shape)[0].kernel(StateBatch(blocks**0, blocks, blocks))
    counters.reset()
    scan(inputs)
    counts = counters.snapshot()
    moved = sum(counts["bytes_read"].values()) + sum(counts["bytes_written"].values())
    assert passes <= moved / inputs.states[:count].nbytes < passes + 0.9


def _scan_equal_keys(device, tokens):
    """With full strength and no decay, the state then recalls the last value alone."""
    shape = _shape(device, key_heads=1, value_heads=1, key_size=16)
    key, ones = torch.ones(tokens, 1, 16) / 4, torch.ones(tokens, 1)
    inputs = _inputs(device, shape, tokens, 2, query=key, key=key, log_decay=ones * 0, beta=ones)
    return native.scan_prefill(device, _one_request(tokens))(inputs), inputs.value


def test_the_delta_rule_is_stable_on_equal_keys(cpu):
    torch.testing.assert_close(*_scan_equal_keys(cpu, 200))


def test_a_prefill_scan_goes_chunk_by_chunk_not_token_by_token(npu):
    def launches(tokens):
        counters.reset()
        _scan_equal_keys(npu, tokens)
        return sum(counters.snapshot()["launches"].values())

    assert launches(66) == launches(128)
    assert launches(1024) - launches(128) < (1024 - 128) / 2
