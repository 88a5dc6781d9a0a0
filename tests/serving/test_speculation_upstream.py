"""vLLM's own end-to-end tests of speculative decoding, from the sdist, with small models put in.

Those that ask for an acceptance rate of a model's head are left out, as they need a trained one.
"""

import asyncio
import multiprocessing
import os
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import pytest
from transformers import AutoConfig, GenerationConfig

from tests.support import harness, offline, upstream_functions
from tests.support.drafts import save_pair
from tests.support.models import letter_tokenizer

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model with an EAGLE head in `draft/`."""
    folder, _ = save_pair("eagle", "qwen3-mild", tmp_path_factory.mktemp("letters"))
    config = AutoConfig.from_pretrained(folder / "draft")
    config.max_position_embeddings = 128  # as one test asks for 80 of them
    config.save_pretrained(folder / "draft")
    GenerationConfig(eos_token_id=0).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


def _load(path, names=(), wanted=None):
    """Return the globals of a file in `tests/v1`, given the imports that most of them share."""
    import torch._dynamo.config
    from vllm import SamplingParams
    from vllm.platforms import current_platform
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.metrics.reader import Counter, Metric

    classes = AsyncExitStack, AsyncLLM, Counter, Metric, RequestOutputKind, SamplingParams
    shared = {each.__name__: each for each in (*classes, StructuredOutputsParams)}
    shared |= {"Any": Any, "asyncio": asyncio, "os": os, "pytest": pytest, "repeat": repeat}
    shared |= {"current_platform": current_platform, "dynamo_config": torch._dynamo.config}
    return upstream_functions.load(f"tests/v1/{path}", shared | dict(names), wanted)


def _for_our_model(folder, options):
    """Return a test's options for an engine, with no GPU's settings and no published draft."""
    dropped = "attention_config", "gpu_memory_utilization", "model"
    ours = {name: value for name, value in options.items() if name not in dropped}
    if "model" in (config := ours.get("speculative_config") or {}):
        ours["speculative_config"] = config | {"model": f"{folder}/draft"}
    ours["max_model_len"] = min(ours.get("max_model_len", 512), 512)
    return {"skip_tokenizer_init": False, "kv_cache_memory_bytes": 2**25} | ours


@contextmanager
def _in_harness(folder, _=None, **options):
    harness._load(folder, _for_our_model(folder, options))
    yield SimpleNamespace(llm=offline.newest())
    harness._unload()


def _test_max_len(folder):
    names = {"get_attn_backend_list_based_on_platform": lambda: [None]}
    wanted = "test_ngram_max_len", "test_eagle_max_len", "_PROMPTS"
    found = _load("spec_decode/test_max_len.py", names, wanted)
    found["_PROMPTS"] = [prompt[:40] for prompt in found["_PROMPTS"]]  # as a letter is a token
    runner = partial(_in_harness, folder)
    upstream_functions.run(found["test_ngram_max_len"], vllm_runner=runner)
    upstream_functions.run(found["test_eagle_max_len"], vllm_runner=runner, monkeypatch=None)


def _assert_same_tokens(outputs_0_lst, outputs_1_lst, **_):
    assert [x[0] for x in outputs_0_lst] == [x[0] for x in outputs_1_lst]


def _test_cpu_spec_decode(folder):
    def start(**options):
        harness._load(folder, _for_our_model(folder, options))
        return offline.newest()

    # Its own check allows a near miss.
    names = {"LLM": object, "_make_llm": start, "check_logprobs_close": _assert_same_tokens}
    wanted = "test_ngram_spec_decode_matches_baseline", "_tuples", "_spec_metric", "PROMPTS"
    found = _load("e2e/test_cpu_spec_decode.py", names, (*wanted, "NUM_LOGPROBS", "SP"))
    with _in_harness(folder) as runner:
        baseline = found["_tuples"](runner.llm.generate(found["PROMPTS"], found["SP"]))
    found[wanted[0]](baseline)
    harness._unload()


def _test_async_scheduling(folder):
    def generate(prompts, sampling_params, return_logprobs):
        outputs = [x.outputs[0] for x in offline.newest().generate(prompts, sampling_params)]
        return [(x.token_ids,) for x in outputs], [x.logprobs for x in outputs]

    @contextmanager
    def runner(_, **options):
        # The test counts on vLLM's block size for its preemptions.
        options |= {"block_size": 16, "max_num_seqs": 34, "distributed_executor_backend": "uni"}
        with _in_harness(folder, **options) as started:
            yield SimpleNamespace(llm=started.llm, generate=generate)

    names = {"VllmRunner": runner, "check_outputs_equal": _assert_same_tokens}
    names |= {"MODEL": folder, "ENFORCE_EAGER": True}
    wanted = "test_with_ngram_gpu_spec_decoding", "run_tests", "run_test", "_all_logprobs_match"
    wanted += "_get_acceptance_length", "_check_draft_counts", "_get_count"
    wanted += "first_prompt", "example_prompts", "default_params"
    _load("e2e/general/test_async_scheduling.py", names, wanted)[wanted[0]](pytest.MonkeyPatch())


@pytest.mark.parametrize("run", [_test_max_len, _test_cpu_spec_decode, _test_async_scheduling])
def test_vllms_tests_of_one_worker_pass(driver, model, run):
    with driver("cpu").borrow() as call:
        call(run, model)


def _test_eagle_dp(folder):
    from vllm import AsyncEngineArgs

    multiprocessing.set_start_method("fork", force=True)  # as in `offline.start`

    def arguments(**options):
        return AsyncEngineArgs(model=folder, **_for_our_model(folder, options))

    def with_draft(given, speculative_config):
        return replace(given, speculative_config=speculative_config | {"model": f"{folder}/draft"})

    names = {"AsyncEngineArgs": arguments, "replace": with_draft, "ATTN_BACKENDS": []}
    names |= {"DP_SIZE": 2, "IS_DEVICE_CAPABILITY_BELOW_90": False}
    found = _load("distributed/test_eagle_dp.py", names, ["test_run_eagle_dp"])
    # It would ask for a GPU's batch-invariant kernels.
    no_variables = SimpleNamespace(setenv=lambda *_: None)
    asyncio.run(found["test_run_eagle_dp"](no_variables, attn_backend=None))


def test_vllms_test_of_data_parallel_engines_passes(driver, model):
    driver("cpu")(_test_eagle_dp, model)
