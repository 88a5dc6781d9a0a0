"""Finding the tokens that overflowed, whether the chip saturates or gives inf."""

from types import SimpleNamespace

import pytest
import torch

from ascend_overlay.devices import overflow
from ascend_overlay.devices.ops.row_max_abs import ROW_MAX_ABS
from ascend_overlay.devices.overflow import OverflowCheck
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.devices.verification.confirm import KernelResolver
from ascend_overlay.simulator import counters
from tests.devices.shapes import HIDDEN_SIZE, confirm


@pytest.fixture(params=["npu", "a2"])
def card(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def row_max_abs(card):
    return KernelResolver(card).resolve(ROW_MAX_ABS, RowShape(torch.float16, HIDDEN_SIZE))


def doubled(rows, large):
    values = torch.ones(rows, 32).half()
    values[large, -1] = -40000
    return values.npu() * 2


@pytest.mark.parametrize("most_pending", [0, 2000, 2**20])
def test_each_token_is_found_in_whichever_tensor_with_no_wait(
    card, row_max_abs, monkeypatch, most_pending
):
    monkeypatch.setattr(overflow, "_MAX_PENDING_BYTES", most_pending)
    # The last has four rows for each token, as a vision encoder's patches are.
    tensors = [doubled(6, [1]), *[doubled(6, []) for _ in range(9)], doubled(6, [4])[None]]
    tensors.append(doubled(24, [23]))
    counters.reset()
    check = OverflowCheck(row_max_abs, defer=True)
    for tensor in tensors:
        check.add(tensor)
    found = check.overflowed(6, card.torch_device)
    assert counters.snapshot()["synchronizations"] == 0
    assert found.flatten().tolist() == [False, True, False, False, True, True]


def test_rows_that_belong_to_no_one_token_count_for_all(card, row_max_abs):
    check = OverflowCheck(row_max_abs, defer=True)
    check.add(doubled(7, [0]))
    assert check.overflowed(3, card.torch_device).all()


def test_a_maximum_that_drops_nan_gives_way(a2, monkeypatch):
    sound = torch.linalg.vector_norm
    monkeypatch.setattr(
        torch.linalg, "vector_norm", lambda x, *a, **k: sound(x.nan_to_num(0), *a, **k)
    )
    assert confirm(a2, block_size=128).names()["row_max_abs"] == "torch"


class ScalingNorm(torch.nn.LayerNorm):
    def __call__(self, x):
        return super().__call__(x), x.mul_(0.5)


def test_an_overflow_that_the_model_scales_in_place_is_found(card, monkeypatch):
    from ascend_overlay.runner import overflow as runner

    monkeypatch.setattr(runner, "get_tp_group", lambda: SimpleNamespace(world_size=1))
    norm = ScalingNorm(32, device="npu", dtype=torch.float16).requires_grad_(False)
    config = SimpleNamespace(multimodal_config=None, get_hidden_size=lambda: 32)
    detector = runner.OverflowDetector(norm, config, KernelResolver(card))
    detector.forward(lambda: norm(doubled(3, []))[0])  # as the profile run does
    hidden_states = detector.forward(lambda: norm(doubled(3, [1]))[0])
    assert runner.is_marked(hidden_states).flatten().tolist() == [False, True, False]
