"""Holds a decode step's bytes to those that it needs, at the widths of published models."""

import pytest

from tests.support import step_costs
from tests.support.real_widths import FULL, LINEAR, MODELS
from tests.support.step_costs import MOST_BYTES

IN_CI = {("310p", "Qwen3-1.7B-W8A8"), ("a2", "Qwen3.5-35B-A3B"), ("a2", "DeepSeek-V3.2")}
# By chip and model, the ratio at batch 32 where it misses the target. docs/simulator.md says why.
MISSED = {}
CASES = [
    pytest.param(chip, name, marks=() if (chip, name) in IN_CI else pytest.mark.full)
    for name, model in MODELS.items()
    for chip in model.chips
]


@pytest.mark.parametrize(("chip", "name"), CASES)
def test_a_step_moves_little_more_than_its_weights_and_cache(driver, chip, name):
    costs = step_costs.measure(driver, chip, MODELS[name], ["greedy", "penalties"])
    for (_, batch), cost in costs.items():
        assert cost.counts["replayed"], "the step ran eagerly"
        most = MISSED.get((chip, name), MOST_BYTES) if batch > 1 else MOST_BYTES
        assert 1 <= cost.ratio <= most, cost.moved.most_common(8)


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
