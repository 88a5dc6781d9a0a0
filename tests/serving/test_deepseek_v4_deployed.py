"""DeepSeek-V4 as it is deployed: quantized, with its MTP layer, and over several engines."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ascend_overlay.errors import OverlayError
from ascend_overlay.settings import EXCHANGE
from tests.serving.scenarios import case
from tests.serving.test_drafters import _decode_steps
from tests.support import deepseek_v4_reference as reference
from tests.support import harness, lockstep, offline, speculation
from tests.support.agreement import assert_matches
from tests.support.deepseek_v4_exports import FLOATS, TOOLS_W4A8, TOOLS_W8A8, W4A8, W8A8
from tests.support.drafting import DRAFTS, MEAN_LOGIT_GAP, assert_drafts_agree, recorded
from tests.support.exports import edited
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR
from tests.support.stepping import Planned

MAX_LEN = 640
MTP = {"method": "mtp", "num_speculative_tokens": DRAFTS}
OPTIONS = {
    "max_model_len": MAX_LEN,
    "max_num_batched_tokens": 160,
    "max_num_seqs": 4,
    "cudagraph_capture_sizes": [4 * (1 + DRAFTS)],
    "kv_cache_memory_bytes": 2**26,
}
# The first two draft across the end of a group of each ratio. The last comes in two chunks.
PROMPTS = random_prompts([1, 122, 250], seed=1)


def _assert_agrees(folder, answers, exact):
    for answer in answers if exact else ():
        assert_matches(answer, reference.logprobs_of(folder, answer), exact)
    assert reference.mean_logprob_error(folder, answers) < MEAN_LOGPROB_ERROR


@pytest.fixture(
    scope="module",
    params=[
        case("cpu", FLOATS, serving=True),
        case("sim-a2", W4A8),
        case("cpu", TOOLS_W4A8, full=True),
        case("sim-a2", TOOLS_W8A8, full=True),
        case("sim-a2", TOOLS_W4A8, full=True),
    ],
)
def llm(request, driver, export):
    device, name = request.param
    llm = SimpleNamespace(device=device, method="mtp", folder=export(name), exact=name == FLOATS)
    options = OPTIONS | {"block_size": 4 if device == "cpu" else 16, "speculative_config": MTP}
    gap = None if llm.exact else MEAN_LOGIT_GAP
    llm.assert_drafts_agree = partial(assert_drafts_agree, llm, most_gap=gap, max_len=MAX_LEN)
    with harness.load(driver(device), llm.folder, **options) as llm.call:
        yield llm


def test_drafts_are_the_references_as_some_are_accepted(llm):
    answers, proposals = llm.call(recorded, speculation.generate, PROMPTS, 12)
    _assert_agrees(llm.folder, answers, llm.exact)
    llm.assert_drafts_agree(answers, proposals)
    drafted, accepted = llm.call(speculation.acceptance)
    assert 8 < accepted < drafted


def test_a_prefix_hit_has_the_drafts_window_or_a_step_is_replayed(llm):
    llm.call(offline.in_workers, speculation.restore)
    if llm.device != "cpu":
        steps, eager_drafts = llm.call(_decode_steps, random_prompts([5, 9, 61], seed=3))
        assert eager_drafts == 1  # after the prompts
        assert [(step["waits"], bool(step["ran_python"])) for step in steps] == [(1, False)] * 5
        assert {"npu_quant_matmul", "npu_grouped_matmul"} <= steps[0]["replayed"].keys()
        return
    (prompt,) = random_prompts([520], seed=2)
    llm.call(offline.generate, [prompt], 1)
    answers, proposals = llm.call(recorded, offline.generate, [prompt], 4)
    assert answers[0].cached_tokens == 512
    _assert_agrees(llm.folder, answers, llm.exact)
    llm.assert_drafts_agree(answers, proposals)
    llm.call(_spoil_drafts_window, prompt)
    spoiled, proposals = llm.call(recorded, offline.generate, [prompt], 4)
    with pytest.raises(AssertionError):
        llm.assert_drafts_agree(spoiled, proposals)


def _spoil_drafts_window(prompt):
    """Zero the draft's part of the blocks that the prompt hits. Other groups share its tensor."""
    runner = offline.in_worker(lambda worker: worker.model_runner)
    drafter = runner.drafter
    with mock.patch.object(drafter, "plan", wraps=drafter.plan) as plan:
        offline.generate([prompt], 1)
    ((table,),), (name,) = plan.call_args.args[0].tables, drafter.layer_names
    runner.compilation_config.static_forward_context[name].kv_cache[0][table[: 512 // 4]] = 0


def test_each_quantized_layer_is_the_formats_arithmetic(llm):
    export = reference.tensors_of(llm.folder)
    seen = llm.call(_quantized_layers, PROMPTS[1])
    # Three in attention and two in the shared expert, of four layers; and the indexer's.
    assert len(seen) == (0 if llm.exact else 4 * 5 + 1)
    for path, (x, out) in seen.items():
        parent, _, leaf = reference.stored_name(path).rpartition(".")
        parts = ["w1", "w3"] if path.endswith("gate_up_proj") else [leaf]
        expected = torch.cat([export.linear(f"{parent}.{p}", torch.tensor(x)) for p in parts], 1)
        error = (torch.tensor(out) - expected).norm() / expected.norm()
        assert error < (2e-4 if llm.device == "cpu" else 5e-3), path


def _quantized_layers(prompt):
    """Return the first input and output of each quantized linear layer, the draft's included."""
    from ascend_overlay.weights.linear import QuantizedLinear

    runner, seen = offline.in_worker(lambda worker: worker.model_runner), {}

    def keep(layer, inputs, out):
        seen.setdefault(layer.prefix, [x.cpu().tolist() for x in (inputs[0], out)])

    hooks = [
        layer.register_forward_hook(keep)
        for layer in (*runner.get_model().modules(), *runner.drafter.model.modules())
        if isinstance(getattr(layer, "quant_method", None), QuantizedLinear)
    ]
    offline.generate([prompt], 1)
    for hook in hooks:
        hook.remove()
    return seen


@pytest.mark.full
@pytest.mark.parametrize(("ours", "tools"), [(W8A8, TOOLS_W8A8), (W4A8, TOOLS_W4A8)])
def test_the_quick_fixtures_have_the_tools_tensors(export, ours, tools):
    def described(name):
        found = reference.tensors_of(export(name))
        return {
            name: (found.labels[name], x.shape, x.is_floating_point() or x.dtype)
            for name, x in found.tensors.items()
        }

    assert described(ours) == described(tools)


@pytest.mark.parametrize(
    ("device", "name", "split", "ways"),
    [
        ("cpu", FLOATS, {"enable_expert_parallel": True}, "all-to-all"),
        pytest.param("cpu", W8A8, {}, "all-gather", marks=pytest.mark.full),
        pytest.param(
            *("sim-a2", W4A8, {"enable_expert_parallel": True, "tensor_parallel_size": 2}),
            "all-to-all,dispatch",
            marks=pytest.mark.full,
        ),
    ],
)
def test_two_engines_route_each_token_by_its_own_id(driver, export, device, name, split, ways):
    def planned(lengths, seed):
        return [Planned(x, {"max_tokens": 5, "logprobs": 0}) for x in random_prompts(lengths, seed)]

    with lockstep.forks(driver(device), **{EXCHANGE: ways}) as call:
        call.start(export(name), speculative_config=MTP, **OPTIONS | split)
        busy = call.serve(planned([1, 17], seed=0), planned([170], seed=1))
        one_idle = call.serve([], planned([126], seed=2))
    assert sum(step["is_dummy"] for step in one_idle[0].steps) >= 5
    answers = [answer for each in (*busy, *one_idle) for answer in each.answers]
    assert len(answers) == 4
    _assert_agrees(export(name), answers, exact=name == FLOATS)


def _drop(found, *parts):
    for name in [name for name in found.tensors if any(part in name for part in parts)]:
        del found.tensors[name], found.labels[name]


def _as_deepseek_publishes_it(found):
    found.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.full
@pytest.mark.parametrize(
    ("edit", "method", "message"),
    [
        (lambda found: _drop(found, "1.ffn.gate.tid2eid"), "mtp", "lacks .*1.mlp.gate.tid2eid"),
        (lambda found: _drop(found, "mtp."), "mtp", "has no MTP layer"),
        (lambda found: _drop(found, "mtp.0.e_proj"), "mtp", "lacks mtp.0.e_proj"),
        (lambda found: None, "dspark", "DSparkDraftModel, which is not supported"),
        (_as_deepseek_publishes_it, "mtp", "fp8.*ModelSlim"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(driver, export, tmp_path, edit, method, message):
    with edited(export(W8A8), tmp_path / "edited") as found:
        edit(found)
    options = OPTIONS | {"speculative_config": MTP | {"method": method}}
    with (
        pytest.raises(OverlayError, match=message),
        harness.load(driver("cpu"), tmp_path / "edited", **options),
    ):
        pass
