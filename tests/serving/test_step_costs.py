"""Holds a decode step's bytes to those that it needs, at the widths of published models."""

import pytest

from tests.support import step_costs
from tests.support.real_widths import FULL, LINEAR, MODELS
from tests.support.step_costs import MOST_BYTES

IN_CI = {("310p", "Qwen3-1.7B-W8A8"), ("a2", "DeepSeek-V2-Lite")}
REQUESTS = "greedy", "penalties"
# Where the target is missed: by chip, model and batch, what each of REQUESTS moves instead.
# docs/internals/performance.md gives the causes. With experts there is a margin: routing is random.
MISSED = {
    ("310p", "Qwen3.5-4B", 32): (1.99, 2.05),
    ("310p", "Granite-4.0-H-Tiny", 32): (1.52, 1.53),
    ("310p", "Qwen3.5-35B-A3B", 32): (1.35, 1.37),
    ("310p", "Qwen3-30B-A3B-W4A8", 1): (1.37, 1.38),
    ("310p", "Qwen3-30B-A3B-W4A8", 32): (1.8, 1.82),
    ("310p", "Qwen3-1.7B-W4A8", 1): (1.51, 1.52),
    ("310p", "Qwen3-1.7B-W4A8", 32): (1.21, 1.3),
    ("a2", "Gemma-3-1B", 32): (MOST_BYTES, 1.44),
    ("a2", "Qwen3.5-4B", 32): (1.22, 1.28),
    ("a2", "Qwen3-1.7B-W8A8-C8", 32): (MOST_BYTES, 1.25),
}
CASES = [
    pytest.param(chip, name, marks=() if (chip, name) in IN_CI else pytest.mark.full)
    for name, model in MODELS.items()
    for chip in model.chips
]


@pytest.mark.parametrize(("chip", "name"), CASES)
def test_a_step_moves_little_more_than_its_weights_and_cache(driver, chip, name):
    costs = step_costs.measure(driver, chip, MODELS[name], REQUESTS)
    for (request, batch), cost in costs.items():
        most = MISSED.get((chip, name, batch), [MOST_BYTES] * 2)[REQUESTS.index(request)]
        assert 1 <= cost.ratio <= most, (request, batch, cost.moved.most_common(8))
        assert sum(cost.counts["launches"].values()) <= 25
        assert (cost.counts["waits"], cost.counts["drains"]) == (1, 0)
        assert cost.counts["bytes_to_host"] <= 64 * batch
        assert (cost.recurrent_launches or 0) <= 40


def test_the_counts_are_those_of_a_step_that_computes(driver):
    """Its head and feed-forward weights are large enough to be skipped."""
    model = MODELS["Qwen3.5-4B"]
    narrow = {"hidden_size": 256, "intermediate_size": 2048, "vocab_size": 4096}
    narrow |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_attention_heads": 4}
    model = model._replace(widths=model.widths | narrow, layers={LINEAR: 3, FULL: 1}, context=128)
    skipped, computed = (
        step_costs.measure(driver, "310p", model, ["penalties"], (4,), computes)
        for computes in (False, True)
    )
    assert [cost[1:] for cost in skipped.values()] == [cost[1:] for cost in computed.values()]
