"""What the A2's gated delta operators refuse. tests/devices/test_mamba.py has their results."""

import pytest
import torch

from ascend_overlay.simulator.card import CARD

RECURRENT, CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"


def call(torch_npu, name, tokens=2, heads=2, size=16, blocks=9, key=0.1, beta=0.5, g=-0.5, **state):
    def full(shape, value, dtype=torch.bfloat16):
        return torch.full(shape, value, dtype=dtype).npu()

    arguments = {
        "query": full((tokens, 1, size), 0.1),
        "key": full((tokens, 1, size), key),
        "value": full((tokens, heads, size), 1),
        "beta": full((tokens, heads), beta),
        "g": full((tokens, heads), g, torch.float32),
        "actual_seq_lengths": full((1,), tokens, torch.int32),
    }
    if name == RECURRENT:
        arguments["state"] = full((blocks, heads, size, size), 0, **state)
        arguments["ssm_state_indices"] = torch.arange(tokens, dtype=torch.int32).npu()
    else:
        arguments["initial_state"] = full((1, heads, size, size), 0, **state)
    return arguments | {"result": getattr(torch_npu, name)(**arguments, scale=1.0)}


def test_a_shortcut_leaves_the_results_shape_as_it_is(torch_npu, a2_chip, monkeypatch):
    monkeypatch.setattr(CARD, "takes_shortcuts", True)
    assert call(torch_npu, CHUNKED, tokens=200)["result"][0].shape == (200, 2, 16)


def test_each_token_writes_its_own_block(torch_npu, a2_chip):
    states = call(torch_npu, RECURRENT, dtype=torch.float32)["state"].cpu()
    first = 0.5 * 0.1
    decayed = first * torch.e**-0.5
    second = decayed + 0.5 * (1 - decayed * 1.6) * 0.1
    assert states[:3].mean((1, 2, 3)).tolist() == pytest.approx([first, second, 0], rel=0.01)


@pytest.mark.parametrize(
    ("name", "changes", "rule"),
    [
        (RECURRENT, {"g": 0}, "below 0"),
        (RECURRENT, {"beta": 1}, "each `beta`"),
        (RECURRENT, {"tokens": 9}, "at most 8 tokens"),
        (RECURRENT, {"blocks": 1}, "as many blocks"),
        (RECURRENT, {"dtype": torch.float16}, "`state` must be"),
        (CHUNKED, {"g": -1.01}, "each `g`"),
        (CHUNKED, {"beta": 0}, "each `beta`"),
        (CHUNKED, {"key": 1.5}, "each value of `key`"),
        (CHUNKED, {"heads": 65}, "at most 64 heads"),
        (CHUNKED, {"size": 144}, "at most 128"),
        (CHUNKED, {"dtype": torch.float32}, "`initial_state` must be"),
    ],
)
def test_what_the_documentation_rules_out_is_refused(torch_npu, a2_chip, name, changes, rule):
    with pytest.raises(RuntimeError, match=f"^{name}: .*{rule}"):
        call(torch_npu, name, **changes)
