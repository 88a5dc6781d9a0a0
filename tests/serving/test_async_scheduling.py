"""Asynchronous, replayed steps give the tokens of eager steps that wait, and do not wait."""

import re
import shutil
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig
from vllm.sampling_params import StructuredOutputsParams

from tests.serving.scenarios import case
from tests.support import harness, offline, vision
from tests.support.agreement import MEAN_LOGPROB_ERROR, assert_agrees
from tests.support.families import FAMILIES
from tests.support.models import letter_tokenizer, random_prompts, reference_logprobs
from tests.support.stepping import Planned, counts_by_step, serve

# Fewer slots than requests, and prompts that take two steps.
SMALL = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 128}
ROOMY = SMALL | {"kv_cache_memory_bytes": 2**25}
WAITING = {"async_scheduling": False, "enforce_eager": True}
GRAPHS = {"cudagraph_capture_sizes": [4]}
PATTERN = "[a-f]{3}-[0-9]{2}:[xy]"
IN_CI = [("sim-310p", "qwen3"), ("sim-a2", "qwen3.5")]
OTHERS = ["qwen3", "ministral", "qwen3-moe", "qwen3.5", "granite", "deepseek-v3"]
CASES = [
    case(device, name, full=(device, name) not in IN_CI, serving=(device, name) == IN_CI[0])
    for device, names in (("sim-310p", OTHERS), ("sim-a2", [*OTHERS, "gemma3", "deepseek-v3.2"]))
    for name in names
]
# With the tensor-parallel and pipeline-parallel sizes. CI runs the first.
SPLITS = [
    ("sim-310p", "qwen3", (1, 2)),
    ("sim-310p", "qwen3", (2, 1)),
    ("sim-a2", "qwen3.5", (2, 1)),
    ("sim-a2", "qwen3", (2, 2)),
    ("sim-a2", "ministral", (1, 3)),
]
SAMPLED = [
    {"temperature": 0.9, "top_k": 20, "top_p": 0.9},
    {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"presence_penalty": 2.0, "logit_bias": {7: 2}},
    {"temperature": 1.0, "min_tokens": 5, "allowed_token_ids": [9, 10, 11], "stop_token_ids": [9]},
]


def _workload(stop_tokens=()):
    """The first three cross into a second block together. Others take the slots that come free."""
    prompts = random_prompts([124, 122, 120, 5, 150, 9, 1, 30], seed=0)
    greedy = {"max_tokens": 14, "logprobs": 5}  # enough to hold every token of a tie
    planned = [Planned(prompt, greedy, arrives=row) for row, prompt in enumerate(prompts)]
    planned[3] = planned[3]._replace(aborted_after=3)
    planned[4] = planned[4]._replace(options=greedy | {"stop_token_ids": list(stop_tokens)})
    planned[5] = planned[5]._replace(options=greedy | {"max_tokens": 1})
    planned[6] = planned[6]._replace(aborted_after=1)
    return planned


def _serve_with_preemptions(planned):
    """Preempt the oldest running request now and then, as the scheduler would for lack of room."""
    scheduler = offline.newest().llm_engine.engine_core.engine_core.scheduler
    seen = Counter()

    def preempt():
        seen["steps"] += 1
        if seen["steps"] in (7, 12, 13):
            request = scheduler.running.pop(0)
            seen["in flight"] += request.num_in_flight_tokens > 0
            scheduler._preempt_request(request, 0.0)

    return serve(planned, preempt), seen["in flight"]


def _sampled():
    prompts = random_prompts([6] * len(SAMPLED), seed=1)
    fixed = {"max_tokens": 10, "seed": 3}
    return [Planned(prompt, each | fixed) for prompt, each in zip(prompts, SAMPLED, strict=True)]


def _with_a_grammar():
    grammar = {"structured_outputs": StructuredOutputsParams(regex=PATTERN), "detokenize": True}
    first, second = random_prompts([4, 6], seed=5)
    return [Planned(first, grammar | {"max_tokens": 8}), Planned(second, {"max_tokens": 10})]


def _tokens(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def assert_same_tokens(found, expected):
    """Greedy texts may part only at a tie: other batches round otherwise, in 16 bits."""
    for output, reference in zip(found, expected, strict=True):
        ours, theirs = output.outputs[0], reference.outputs[0]
        pairs = zip(ours.token_ids, theirs.token_ids, theirs.logprobs, strict=False)
        if parted := next(((a, b, top) for a, b, top in pairs if a != b), None):
            a, b, top = parted
            assert top[b].logprob - top[a].logprob < MEAN_LOGPROB_ERROR
        elif theirs.finish_reason:  # else it was aborted
            assert (ours.token_ids, ours.finish_reason) == (theirs.token_ids, theirs.finish_reason)


def _waiting_steps(call):
    """Return a workload in which one request meets a stop token, and what it gives."""
    (unstopped,) = call(serve, [_workload()[4]._replace(arrives=0)])
    planned = _workload(stop_tokens=unstopped.outputs[0].token_ids[4:7])
    expected = call(serve, planned)
    assert expected[4].outputs[0].finish_reason == "stop"
    return planned, expected


def _follow_up(call):
    """Go on from an answer that stops at a block's end, so that an extra step begins the next."""
    (prompt,) = random_prompts([123], seed=4)
    options = {"max_tokens": 20, "min_tokens": 5, "logit_bias": {9: 100}, "stop_token_ids": [9]}
    (tokens,) = _tokens(call(serve, [Planned(prompt, options)]))
    assert len(prompt + tokens) == 129
    return call(offline.generate, [prompt + tokens + [20]], 4)[0]


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint, tmp_path_factory):
    device, name = request.param
    model = shutil.copytree(checkpoint(name), tmp_path_factory.mktemp(name) / "with-tokenizer")
    letter_tokenizer().save_pretrained(model)
    if name == "granite":
        # A prefill rebuilds a preempted request's Mamba state, and rounds otherwise than decodes.
        # That would decide near ties between experts, so here each token takes them all.
        config = AutoConfig.from_pretrained(model)
        config.num_experts_per_tok = config.num_local_experts
        config.save_pretrained(model)
    llm, options = SimpleNamespace(model=model), ROOMY | {"skip_tokenizer_init": False}
    with harness.load(driver(device), model, **options, **WAITING) as call:
        llm.planned, llm.expected = _waiting_steps(call)
        llm.sampled, llm.with_a_grammar = call(serve, _sampled()), call(serve, _with_a_grammar())
        llm.follow_up = _follow_up(call)
    with harness.load(driver(device), model, **options, **GRAPHS) as llm.call:
        yield llm


def test_tokens_are_the_waiting_steps_despite_preemptions_aborts_and_stops(llm):
    found, preempted_in_flight = llm.call(_serve_with_preemptions, llm.planned)
    assert preempted_in_flight == 3
    assert_same_tokens(found, llm.expected)
    assert_agrees(llm.model, [offline.answer(output) for output in found], exact=False)


def test_seeded_and_penalised_tokens_are_the_waiting_steps(llm):
    assert _tokens(llm.call(serve, _sampled())) == _tokens(llm.sampled)


def test_a_step_is_launched_before_the_last_ones_tokens_arrive(llm):
    prompts = random_prompts([150, 127, 3, 40, 2], seed=2)
    kinds = [{}, *SAMPLED]
    planned = [
        Planned(prompt, each | {"max_tokens": 8}, arrives=2 * row)
        for row, (prompt, each) in enumerate(zip(prompts, kinds, strict=True))
    ]
    launches, outputs = llm.call(counts_by_step, planned)
    assert any(min(step["tokens"]) == 1 < max(step["tokens"]) for step in launches)
    _assert_lean(launches, outputs)


def _assert_lean(launches, outputs):
    for step in launches:
        assert step["synchronizations"] == step["waits"] == 0, step["tokens"]
        assert step["bytes_to_host"] <= 64 * len(step["tokens"])
    decodes = [step for step in launches if max(step["tokens"]) == 1]
    assert all(any("attention" in name for name in step["replayed"]) for step in decodes)
    assert max(sum(step["launches"].values()) for step in decodes) <= 25
    assert [step["synchronizations"] for step in outputs] == [1] * len(launches)
    # Each wait but the last leaves the card the next step to work on.
    assert {(step["ahead"], step["drains"]) for step in outputs[:-1]} == {(1, 0)}


@pytest.mark.parametrize(
    "which",
    [
        case(device, name, full=(device, name) != ("sim-310p", "qwen2.5-vl"))
        for device in ("sim-310p", "sim-a2")
        for name in vision.VISION
    ],
)
def test_a_step_that_encodes_a_picture_does_not_wait(driver, checkpoint, which):
    device, name = which
    pictures = vision.prompt(4, vision.picture(200, 130, 0), vision.picture(64, 64, 1), 2, seed=1)
    planned = [Planned([20, 21], SAMPLED[1] | {"max_tokens": 9})]
    planned.append(Planned(pictures, {"max_tokens": 3}, arrives=3))
    options = ROOMY | {
        "skip_tokenizer_init": False,
        "limit_mm_per_prompt": {"image": 2, "video": 0},
    }
    with harness.load(driver(device), checkpoint(name), **options, **GRAPHS) as call:
        _assert_lean(*call(counts_by_step, planned))


def test_a_grammars_mask_is_made_from_the_newest_token(llm):
    (output, *_) = found = llm.call(serve, _with_a_grammar())
    assert re.fullmatch(PATTERN, output.outputs[0].text)
    assert _tokens(found) == _tokens(llm.with_a_grammar)
    launches, outputs = llm.call(counts_by_step, _with_a_grammar())
    # The model is still launched ahead, and the sampling once the last token has come.
    assert {step["waits"] for step in launches} == {0}
    assert {step["synchronizations"] for step in outputs} == {1}


def test_a_hit_on_decoded_blocks_is_right_after_the_step_that_follows_a_stop(llm):
    answer = _follow_up(llm.call)
    assert answer.cached_tokens == llm.follow_up.cached_tokens
    assert_agrees(llm.model, [answer], exact=False)


def _two_turns(first, second):
    """Stream two inputs into one request. Return the second turn, as an answer to all before it."""
    from vllm import SamplingParams
    from vllm.v1.request import Request, RequestStatus

    core = offline.newest().llm_engine.engine_core.engine_core

    def turn(tokens, **options):
        params = SamplingParams(temperature=0, logprobs=0, **options)
        hasher = core.request_block_hasher
        core.add_request(Request("s", tokens[:], params, None, block_hasher=hasher, resumable=True))
        outputs = []
        while not (outputs and outputs[-1].finish_reason is not None):
            by_client, _ = core.step_fn()
            outputs += [output for each in (by_client or {}).values() for output in each.outputs]
        tokens = [output.new_token_ids[0] for output in outputs]
        return tokens, [float(output.new_logprobs.logprobs[0][0]) for output in outputs]

    stop = {"min_tokens": 2, "logit_bias": {9: 100}, "stop_token_ids": [9]}
    (*kept, _), _ = turn(first, max_tokens=9, **stop)
    tokens, logprobs = turn(second, max_tokens=4)
    core.scheduler.finish_requests("s", RequestStatus.FINISHED_ABORTED)
    return offline.Answer(first + kept + second, tokens, logprobs, [], 0, "length")


def test_streaming_input_goes_on_rightly_from_a_turn_that_met_a_stop_token(llm):
    answer = llm.call(_two_turns, *random_prompts([5, 1], seed=6))
    assert_agrees(llm.model, [answer], exact=False)


def test_prompt_logprobs_in_a_slot_that_held_placeholders(llm):
    first, second = random_prompts([10, 13], seed=3)
    aborted = [Planned(first, {"max_tokens": 9}, aborted_after=3)] * 4
    *_, output = llm.call(
        serve, [*aborted, Planned(second, {"max_tokens": 2, "prompt_logprobs": 0})]
    )
    expected = reference_logprobs(llm.model, second, 12)[range(12), second[1:]]
    error = expected - torch.tensor(offline.answer(output).prompt_logprobs)
    assert error.abs().mean() < MEAN_LOGPROB_ERROR


def _serve_without_waiting(planned):
    from ascend_overlay.devices.selection import current_device

    with mock.patch.object(current_device(), "record_model_event", mock.Mock()):
        return serve(planned)


def test_without_the_wait_for_a_steps_copy_its_tokens_are_wrong(llm):
    found = llm.call(_serve_without_waiting, _sampled()[:1])
    assert _tokens(found) != _tokens(llm.sampled[:1])


def _is_asynchronous(worker):
    return worker.vllm_config.scheduler_config.async_scheduling


@pytest.mark.parametrize("name", ["qwen3", pytest.param("granite", marks=pytest.mark.full)])
def test_the_host_waits_unless_asked_and_gives_the_same_tokens(driver, checkpoint, name):
    with harness.load(driver("cpu"), checkpoint(name), **ROOMY) as call:
        assert not call(offline.in_worker, _is_asynchronous)
        planned, expected = _waiting_steps(call)
        sampled = call(serve, _sampled())
    with harness.load(driver("cpu"), checkpoint(name), **ROOMY, async_scheduling=True) as call:
        found, preempted_in_flight = call(_serve_with_preemptions, planned)
        assert _tokens(call(serve, _sampled())) == _tokens(sampled)
    assert preempted_in_flight == 3
    assert _tokens(found) == _tokens(expected)


@pytest.mark.parametrize(
    ("device", "name", "sizes"),
    [
        pytest.param(*each, id=f"{each[0]}-{each[1]}-{each[2]}", marks=[pytest.mark.full] * bool(n))
        for n, each in enumerate(SPLITS)
    ],
)
def test_several_workers_give_the_waiting_steps_tokens(driver, checkpoint, device, name, sizes):
    model = checkpoint(name)
    with harness.load(driver(device), model, **ROOMY, **WAITING) as call:
        planned, expected = _waiting_steps(call)
    options = dict(zip(("tensor_parallel_size", "pipeline_parallel_size"), sizes, strict=True))
    if name not in FAMILIES:  # room for two of the first three requests, once they have grown
        options |= {"block_size": 128, "num_gpu_blocks_override": 5}
    with offline.engine(driver(device), model, **ROOMY, **options) as call:
        assert all(call(offline.in_workers, _is_asynchronous))
        found = call(serve, planned)
        assert name in FAMILIES or call(offline.preemptions)
    assert_same_tokens(found, expected)
    assert_agrees(model, [offline.answer(output) for output in found], exact=False)
