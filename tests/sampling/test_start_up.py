"""A card that samples wrongly fails its trial, and a sound one gets a few graphs."""

import pytest
import torch

from ascend_overlay.devices.sampling import draw
from ascend_overlay.devices.sampling.stages import Stage, Stages
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.runner.distributed.consensus import TrialError
from ascend_overlay.runner.sample import device_sampler, start_up
from ascend_overlay.simulator.chips import GRAPHS
from tests.sampling.rig import HIDDEN_SIZE, Rig, params

VOCABULARY = 4500
MARKERS = [1], [2], [3, 2]


@pytest.mark.parametrize("vocab_size", [20, VOCABULARY])
@pytest.mark.parametrize("markers", [None, MARKERS])
def test_a_sound_card_passes(card, vocab_size, markers):
    rig = Rig(card, 2, vocab_size, markers)
    start_up.confirm(rig.card)
    expected = "npu_top_k_top_p" if card.chip == "a2" else None
    assert rig.resolver.names().get("top_k_top_p") == expected


# Each stands for a step of sampling that silently does nothing, or not its own job.
FAULTS = {
    "div_": lambda x, *_, **__: x,
    "addcmul_": lambda x, *_, **__: x,
    "floor_": lambda x: x,
    "bitwise_and": lambda x, y: x | y,
    "index_add_": lambda x, *_, **__: x,
    "index_copy_": lambda x, *_: x,
    "cumsum": lambda x, *_, **__: x.clone(),
    "log_": lambda x: x.sub_(1.01).mul_(1e-9),
    "amax": lambda x, *_: x.amin(-1, keepdim=True),
    "_log_softmax": lambda x, *_: x.clone(),
    "maximum": lambda x, y, out=None: out.zero_(),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_operator_fails_the_trial(npu, monkeypatch, name):
    from ascend_overlay.simulator.aten.compute import Operator

    rig, sound = Rig(npu, 2, VOCABULARY, MARKERS), Operator.compute

    def compute(self, *args, **kwargs):
        if self.name == f"aten::{name}":
            return FAULTS[name](*args, **kwargs)
        return sound(self, *args, **kwargs)

    monkeypatch.setattr(Operator, "compute", compute)
    with pytest.raises(TrialError, match="differs"):
        start_up.confirm(rig.card)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("add", {"num_slots": 3800}),
        ("add", {"max_rows": 128, "vocab_size": 133_000}),
        ("index_add_", {"max_rows": 3800}),
    ],
    ids=["counts", "logits", "bars"],
)
def test_indices_that_pass_through_float32_fail_the_trial(npu, monkeypatch, name, sizes):
    from ascend_overlay.simulator.aten.compute import Operator

    rig, sound = Rig(npu, 2, VOCABULARY), Operator.compute
    shape, hidden = rig.card.shape._replace(**sizes), RowShape(rig.dtype, HIDDEN_SIZE)
    large = device_sampler.DeviceSampler(rig.resolver, shape, hidden)

    def rounded(x):
        return x.float().int() if getattr(x, "dtype", None) is torch.int32 else x

    def compute(self, *args, **kwargs):
        if self.name == f"aten::{name}":
            return rounded(sound(self, *map(rounded, args), **kwargs))
        return sound(self, *args, **kwargs)

    start_up.confirm(large)
    monkeypatch.setattr(Operator, "compute", compute)
    start_up.confirm(rig.card)
    with pytest.raises(TrialError, match="differs"):
        start_up.confirm(large)


def test_a_card_that_forces_no_token_fails_the_trial(npu, monkeypatch):
    rig, sound = Rig(npu, 2, VOCABULARY, MARKERS), Stages.finish

    def finish(self, rows):
        if not self.logits.is_cpu:
            self._triggers.fill_(9)
        sound(self, rows)

    monkeypatch.setitem(device_sampler._METHODS, Stage.FINISH, finish)
    with pytest.raises(TrialError, match="differs"):
        start_up.confirm(rig.card)


@pytest.mark.parametrize("fault", ["wrong_ops", "missing_ops"])
def test_a_faulty_top_k_top_p_gives_way_to_plain_torch(a2, change_settings, fault):
    change_settings(**{fault: {"npu_top_k_top_p"}})
    rig = Rig(a2, 2, VOCABULARY)
    start_up.confirm(rig.card)
    assert rig.resolver.names()["top_k_top_p"] == "torch"


def test_faulty_graphs_are_not_used(card, change_settings):
    sampler = Rig(card, 8, VOCABULARY).card
    change_settings(wrong_ops={GRAPHS})
    start_up.capture(sampler, [8])
    assert not sampler.graphs


def test_256_requests_take_41_graphs(card):
    sampler = Rig(card, 256, 64, graphs=range(1, 257)).card
    assert (sampler.sizes, len(sampler.graphs)) == ([1, 8, 32, 128, 256], 41)


def test_no_step_takes_more_memory_than_the_profile(card):
    rig, names = Rig(card, 16, VOCABULARY), list(map(str, range(16)))
    logits = torch.zeros(16, VOCABULARY)

    def peak_of(run):
        card.reset_peak_memory()
        run()
        return card.memory()

    profiled = peak_of(lambda: start_up.profile(rig.card, logits.to(rig.dtype).npu(), 20))
    options = {"repetition_penalty": 2, "presence_penalty": 1, "logprobs": 20, "temperature": 1}
    for number, name in enumerate(names):
        given = params(top_k=[0, 5, 100][number % 3], allowed_token_ids=[1], **options)
        rig.add(name, given, range(50))
    found = peak_of(lambda: rig.step(names, logits))
    assert found.held == profiled.held
    assert 0.9 * profiled.transient < found.transient < 1.01 * profiled.transient


def test_an_index_from_a_row_that_is_not_finite_stays_in_range():
    assert draw.bounded(torch.tensor([-1, 3, 2**31 - 1]), 5).tolist() == [0, 3, 4]
