"""vLLM's own end-to-end tests of `ngram`, from the sdist, with a tiny model put in."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.serving.test_speculation import model  # noqa: F401
from tests.support import harness, offline, upstream_functions

pytestmark = pytest.mark.full


def _run_vllms_tests(folder):
    from vllm import SamplingParams

    @contextmanager
    def vllm_runner(_, **options):
        harness._load(folder, {"skip_tokenizer_init": False} | options)
        yield SimpleNamespace(llm=offline.newest())
        harness._unload()

    names = {"pytest": pytest, "SamplingParams": SamplingParams, "LLM": object}
    wanted = "test_ngram_max_len", "_PROMPTS"
    found = upstream_functions.load("tests/v1/spec_decode/test_max_len.py", names, wanted)
    upstream_functions.run(found[wanted[0]], vllm_runner=vllm_runner)

    def start(**options):
        harness._load(folder, {"skip_tokenizer_init": False, "max_model_len": 256} | options)
        return offline.newest()

    def assert_same_tokens(outputs_0_lst, outputs_1_lst, **_):  # where vLLM allows a near miss
        assert [x[0] for x in outputs_0_lst] == [x[0] for x in outputs_1_lst]

    names |= {"_make_llm": start, "check_logprobs_close": assert_same_tokens}
    wanted = "test_ngram_spec_decode_matches_baseline", "_tuples", "_spec_metric", "PROMPTS"
    wanted += "NUM_LOGPROBS", "SP"
    found = upstream_functions.load("tests/v1/e2e/test_cpu_spec_decode.py", names, wanted)
    baseline = found["_tuples"](start().generate(found["PROMPTS"], found["SP"]))
    harness._unload()
    found[wanted[0]](baseline)
    harness._unload()


def test_vllms_own_tests_pass(driver, model):  # noqa: F811
    with driver("cpu").borrow() as call:
        call(_run_vllms_tests, str(model))
