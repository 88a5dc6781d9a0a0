"""A hybrid's decode steps are replayed, whatever must happen to its recurrent states."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from tests.serving.replays import assert_replays_like_eager_steps, assert_same_answers
from tests.serving.scenarios import running
from tests.support import harness, offline
from tests.support.models import random_prompts

_OF_RECURRENT_LAYERS = "aten::softplus"  # which tells the model's graph from the sampler's
IN_CI = {
    ("sim-310p", "qwen3-next", True),
    ("sim-310p", "granite", False),
    ("sim-a2", "qwen3.5", True),
    ("sim-a2", "granite", True),
}
CASES = [
    pytest.param(
        (device, name, caching),
        id=f"{device}-{name}-{'prefix-caching' if caching else 'no-caching'}",
        marks=[pytest.mark.full] * ((device, name, caching) not in IN_CI),
    )
    for device in ("sim-310p", "sim-a2")
    for name in ("qwen3-next", "qwen3.5", "qwen3.5-moe", "granite")
    for caching in (True, False)
]


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, name, caching = request.param
    options = {"enable_prefix_caching": caching, "num_gpu_blocks_override": 20}
    with running(driver(device), device, name, checkpoint(name), harness.load, **options) as llm:
        llm.caching = caching
        llm.call(offline.in_worker, _watch)
        yield llm


def _serve(llm, replaying):
    """Return the answers, and the counts of each step in which every request had one token."""
    llm.call(_start_anew, replaying)
    new, other, crossing, block = random_prompts([1, 1, 126, 128], seed=9)
    # Three requests are padded to eight. With prefix caching, the last two prompts have one token
    # left, and both start from the checkpoint of the prompt before them.
    batches = [new], [other, crossing, new * 2], [block + new], [block + new, block + other]
    answers = [answer for prompts in batches for answer in llm.check(prompts, 5)]
    assert [answer.cached_tokens for answer in answers[-2:]] == [128 * llm.caching] * 2
    return answers, llm.call(offline.in_worker, _take)


def test_replays_give_the_eager_tokens_and_move_states_with_no_launch_or_wait(llm):
    eager, eager_steps = _serve(llm, replaying=False)
    replayed, steps = _serve(llm, replaying=True)
    assert_same_answers(replayed, eager)
    assert not any(_OF_RECURRENT_LAYERS in step["replayed"] for step in eager_steps)
    kinds = Counter(kind for step in steps for kind in step["kinds"])
    assert kinds.keys() == {"new", "stays"} | ({"moves on"} if llm.caching else set())
    for step in steps:
        assert _OF_RECURRENT_LAYERS in step["replayed"], step["kinds"]
        assert sum(step["launches"].values()) <= 25
        assert step["waits"] <= 1
    # Crossing into a new block adds nothing, so the count cannot grow with the model's depth.
    first, *later = (step for step in steps if len(step["kinds"]) == 3)
    assert any("moves on" in step["kinds"] for step in later) == llm.caching
    assert [step["launches"] for step in later] == [first["launches"]] * len(later)


def test_replays_give_the_eager_tokens_under_preemption(llm):
    llm.call(_start_anew, True)
    before = llm.call(offline.preemptions)
    # They fit at first, and then outgrow the cache together.
    assert_replays_like_eager_steps(llm, random_prompts([121] * 6, seed=3), 16)
    assert llm.call(offline.preemptions) >= before + 2  # once each way


@pytest.mark.parametrize(
    ("num_reqs", "size", "expected"),
    [(1, 16, True), (17, 32, True), (17, 256, False), (127, 256, False), (128, 256, True)],
)
def test_only_a_small_batch_is_more_than_doubled(num_reqs, size, expected):
    from ascend_overlay.runner.attention.mamba import MambaGraphSupport

    assert MambaGraphSupport().is_worth_padding(num_reqs, size) == expected


def _set_small_batch(worker, size):
    from ascend_overlay.runner.attention.mamba import MambaGraphSupport

    before, MambaGraphSupport._SMALL_BATCH = MambaGraphSupport._SMALL_BATCH, size
    return before


def test_a_step_that_is_not_worth_padding_runs_eagerly(llm):
    llm.call(_start_anew, True)
    usual = llm.call(offline.in_worker, _set_small_batch, 2)
    try:
        for count in 3, 4:  # the next graph is for eight
            llm.check(random_prompts([2] * count, seed=count), 8)
    finally:
        llm.call(offline.in_worker, _set_small_batch, usual)
    steps = llm.call(offline.in_worker, _take)
    replayed = {len(x["kinds"]): _OF_RECURRENT_LAYERS in x["replayed"] for x in steps}
    assert replayed == {3: False, 4: True}


@pytest.mark.parametrize("on_plain_torch", [False, True])
def test_a_recurrent_layer_has_at_most_40_launches_in_a_graph(llm, on_plain_torch):
    has_operator = llm.device == "sim-a2" and not on_plain_torch
    # One call of the operator takes half as many requests as the cache has blocks.
    sizes = 1, 10 if has_operator else 40
    few, many = (llm.call(offline.in_worker, _replay_one_layer, n, on_plain_torch) for n in sizes)
    assert max(sum(few.values()), sum(many.values())) <= 40
    assert many.get("npu_recurrent_gated_delta_rule", 0) == has_operator


def _recurrent_layer(worker):
    from ascend_overlay.runner.attention.mamba import MambaLayer

    return next(x for x in worker.get_model().modules() if isinstance(x, MambaLayer))


@torch.inference_mode()
def _replay_one_layer(worker, size, on_plain_torch):
    """Count a layer from its input to its output, with all that a step prepares for it."""
    from vllm.forward_context import set_forward_context

    from ascend_overlay.devices.native import mamba as native
    from ascend_overlay.runner.attention.base import Columns
    from ascend_overlay.runner.attention.mamba import MambaGraphSupport
    from ascend_overlay.simulator import counters

    layer, runner = _recurrent_layer(worker), worker.model_runner
    padding = np.zeros((2, size), np.int32)
    columns = Columns(padding, torch.from_numpy(padding).npu())
    x = torch.ones(size, runner.model_config.get_hidden_size(), dtype=runner.dtype).npu()
    graph, chosen = torch.npu.NPUGraph(), layer.kernels.scan_decode
    if on_plain_torch:
        layer.kernels.scan_decode = partial(
            native.scan_decode, runner.compute_device, layer.shape()
        )
    with torch.npu.graph(graph):
        metadata = {layer.prefix: MambaGraphSupport().build_from_columns(columns)}
        with set_forward_context(metadata, runner.vllm_config):
            layer(x)
    layer.kernels.scan_decode = chosen
    counters.reset()
    graph.replay()
    torch.npu.synchronize()
    return counters.snapshot()["replayed"]


def _start_anew(replaying):
    offline.newest().reset_prefix_cache()
    offline.in_worker(_take)
    offline.in_worker(lambda worker: setattr(worker, "replaying", replaying))


def _watch(worker):
    from vllm.forward_context import get_forward_context

    from ascend_overlay.simulator import counters

    runner, prefix = worker.model_runner, _recurrent_layer(worker).prefix
    execute, sample, replay = runner.execute_model, runner.sample_tokens, runner.graph_runner.run
    worker.steps, worker.replaying, batches = [], True, []

    def execute_model(*args, **kwargs):
        counters.reset()
        return execute(*args, **kwargs)

    def run(*args):
        batches[:] = [get_forward_context().attn_metadata[prefix].batch]
        return replay(*args) if worker.replaying else None

    def sample_tokens(*args):
        output = sample(*args)
        if hasattr(output, "get_output"):  # so that the step's wait is counted with it
            output = output.get_output()
        (batch,) = batches
        if (batch.query_lens == 1).all():
            cases = [batch.sources == 0, batch.sources == batch.blocks]
            kinds = np.select(cases, ["new", "stays"], "moves on").tolist()
            worker.steps.append(counters.snapshot() | {"kinds": kinds})
        return output

    runner.execute_model, runner.sample_tokens = execute_model, sample_tokens
    runner.graph_runner.run = run


def _take(worker):
    steps, worker.steps = worker.steps, []
    return steps
