"""Every kind of request is sampled on the card, with vLLM's results and in few launches."""

from typing import get_args
from unittest import mock

import pytest
from transformers import GenerationConfig
from vllm.config.structured_outputs import StructuredOutputsBackend
from vllm.sampling_params import StructuredOutputsParams as Grammar

from ascend_overlay.errors import OverlayError
from tests.support import harness, offline
from tests.support.extreme_requests import A, B
from tests.support.models import letter_tokenizer, random_prompts, tiny_model
from tests.support.stepping import Planned, serve
from tests.support.steps import decode_steps

C, D = B + 1, B + 2
FEW = [A, B, C, D]  # "a" to "d". "b" starts thinking, and "cd" ends it.
BACKENDS, REFUSED_BACKEND = get_args(StructuredOutputsBackend), "lm-format-enforcer"
OPTIONS = {
    "max_model_len": 320,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
    "num_gpu_blocks_override": 9,
    "block_size": 128,
    "enable_prefix_caching": False,
    "skip_tokenizer_init": False,
    "reasoning_config": {"reasoning_start_str": "b", "reasoning_end_str": "cd"},
    "cudagraph_capture_sizes": [2, 8],
}
KINDS = {
    "repetition": {"repetition_penalty": 1.5},
    "frequency and presence": {"frequency_penalty": 0.3, "presence_penalty": 0.4},
    "logit_bias": {"logit_bias": {A: 9, C: 9.5}},
    "allowed_token_ids": {"allowed_token_ids": FEW},
    "min_tokens": {"min_tokens": 5, "stop_token_ids": [7]},
    "bad_words": {"bad_words": ["aa", "bb", "cc", "dd", "aba", "cdc", "dad"]},
    "thinking_token_budget": {"thinking_token_budget": 3},
    "grammar": {"structured_outputs": Grammar(regex="[a-d]{100}")},
    "logprob_token_ids": {"logprob_token_ids": [A, 7]},
}
FILTERED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
EVERYTHING = {name: value for options in KINDS.values() for name, value in options.items()}
ON_HOST = {"extra_args": {"on_host": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    tiny_model("qwen3-mild").save_pretrained(folder)
    GenerationConfig(eos_token_id=0).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module", params=[pytest.param("sim-310p", marks=pytest.mark.serving), "sim-a2"]
)
def call(request, driver, model):
    with harness.load(driver(request.param), model, **OPTIONS) as call:
        call(offline.in_worker, _add_a_processor_that_the_card_does_not_know)
        yield call


def _add_a_processor_that_the_card_does_not_know(worker):
    from vllm.v1.worker.cpu.logits_processors import LogitsProcessor

    class Unknown(LogitsProcessor):
        def add_request(self, req_idx, sampling_params):
            return bool(sampling_params.extra_args)

        def apply(self, logits, ctx):
            return logits

    worker.model_runner.sampler.host.logits_processors.insert(0, Unknown(None, None))


def _serve(planned):
    """Return each request's output, the preemptions, and the bytes that came to the host."""
    from ascend_overlay.simulator import counters

    scheduler = offline.newest().llm_engine.engine_core.engine_core.scheduler
    # Grammars compile at once, so that the same requests make the same batches.
    scheduler.structured_output_manager._use_async_grammar_compilation = False
    preempted, preempt = [], scheduler._preempt_request

    def note(request, *args, **kwargs):
        preempted.append(request.num_output_tokens)
        return preempt(request, *args, **kwargs)

    scheduler._preempt_request = note
    counters.reset()
    try:
        outputs = serve(planned)
    finally:
        del scheduler._preempt_request
    return outputs, preempted, counters.snapshot()["bytes_to_host"]


def test_greedy_tokens_are_those_of_vllms_sampler_through_chunks_preemptions_and_reuse(call):
    # Eight blocks hold these prompts, but not their outputs too.
    prompts = [[*prompt, *FEW, B] for prompt in random_prompts([110] * 10, seed=0)]
    few = KINDS["allowed_token_ids"]
    options = [few | each | {"frequency_penalty": 0.1} for each in KINDS.values()]
    options = [KINDS["repetition"], *options[1:], EVERYTHING | {"structured_outputs": None}]

    def run(*on_host):
        planned = [
            Planned(prompt, each | {"max_tokens": 24} | (ON_HOST if number in on_host else {}))
            for number, (prompt, each) in enumerate(zip(prompts, options, strict=True))
        ]
        outputs, preempted, bytes_to_host = call(_serve, planned)
        assert any(preempted)
        return [list(output.outputs[0].token_ids) for output in outputs], bytes_to_host

    (found, few_bytes), (expected, many_bytes) = run(), run(*range(10))
    assert found == expected == run(1, 5, 7, 9)[0]
    assert all(len(tokens) == 24 for tokens in found)
    assert few_bytes < many_bytes / 20


def _serve_and_note_errors(planned):
    from ascend_overlay.runner.scheduler import non_finite

    with mock.patch.object(non_finite, "fail_request", wraps=non_finite.fail_request) as fail:
        outputs, *_ = _serve(planned)
    return [x.outputs[0] for x in outputs], [each.args[2] for each in fail.call_args_list]


@pytest.mark.parametrize("where", [{}, ON_HOST], ids=["card", "host"])
def test_a_request_that_can_go_no_further_fails_alone(call, where):
    options = [
        {"allowed_token_ids": [A], "bad_words": ["aaa"]},
        {"thinking_token_budget": 2, "structured_outputs": Grammar(regex="a{9}")},
        {"allowed_token_ids": [A]},
    ]
    planned = [Planned([A, B], each | where | {"max_tokens": 6}) for each in options]
    outputs, errors = call(_serve_and_note_errors, planned)
    assert [output.finish_reason for output in outputs] == ["error", "error", "length"]
    assert [list(output.token_ids) for output in outputs] == [[A] * 2, [A] * 2, [A] * 6]
    assert [error.code for error in errors] == ["validation_error"] * 2
    barred, refused = sorted(error.message for error in errors)
    assert "No token can come next under allowed_token_ids and bad_words" in barred
    assert "thinking_token_budget is spent" in refused


STEPS = KINDS | {
    "filtered and penalised": FILTERED | KINDS["repetition"],
    "long top-k and min-p": {"temperature": 1, "top_k": 100, "min_p": 0.01},
    "everything": EVERYTHING | FILTERED,
}


@pytest.mark.parametrize("options", STEPS.values(), ids=STEPS)
def test_a_replayed_step_takes_at_most_25_launches_one_wait_and_64_bytes(call, options):
    for step in decode_steps(call, 5, **options):
        assert sum(step["launches"].values()) <= 25, step["launches"]
        assert step["synchronizations"] == step["copies_to_host"] == 1
        assert step["bytes_to_host"] <= 64 * 5
        assert step["replayed"]["aten::argmax"]


@pytest.mark.full
@pytest.mark.parametrize("backend", [x for x in BACKENDS if x not in ("auto", REFUSED_BACKEND)])
@pytest.mark.parametrize("device", ["sim-310p", "sim-a2"])
def test_each_backends_masks_are_applied(driver, model, device, backend):
    config = {"structured_outputs_config": {"backend": backend}}
    options = {
        "structured_outputs": Grammar(regex="abc[ad]"),
        "temperature": 1,
        "ignore_eos": False,
    }
    with harness.load(driver(device), model, **OPTIONS, **config) as call:
        (output,), _, bytes_to_host = call(_serve, [Planned([7], options | {"max_tokens": 9})])
    assert list(output.outputs[0].token_ids) in ([A, B, C, A, 0], [A, B, C, D, 0])
    assert bytes_to_host <= 64 * 6


@pytest.mark.serving
def test_a_backend_that_would_fail_at_its_first_request_is_refused(driver, model):
    config = {"structured_outputs_config": {"backend": REFUSED_BACKEND}}
    # A vLLM that no longer has it refuses it itself.
    expected = "names lm-format-enforcer" if REFUSED_BACKEND in BACKENDS else REFUSED_BACKEND
    with pytest.raises((OverlayError, ValueError), match=expected):
        driver("sim-310p")(offline.start, str(model), **config)
