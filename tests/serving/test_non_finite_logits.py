"""A request whose logits overflow fails alone, and says why."""

import json

import pytest
import torch

from tests.support import harness, offline
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts, tiny_model
from tests.support.server import serve_forked

POISON = 7


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Sound in float32. In float16, one token's embedding is infinite."""
    tiny = tiny_model("qwen3")
    with torch.no_grad():
        tiny.model.embed_tokens.weight[POISON, 0] = 1e6
        tiny.lm_head.weight[POISON] = 0  # never drawn
    folder = tmp_path_factory.mktemp("overflowing")
    tiny.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("device", ["cpu", "sim-310p"])
@pytest.mark.serving
def test_neighbours_and_successors_are_unharmed(driver, model, device):
    shared, other = random_prompts([140, 30], seed=0)
    # So few blocks that those full of NaN are used again.
    options = {"dtype": "float16", "block_size": 16, "num_gpu_blocks_override": 16}
    with harness.load(driver(device), model, max_model_len=200, **options) as call:
        call(offline.in_worker, _zero_cache)
        failed, neighbour = call(offline.generate, [[*shared, POISON], other], 6)
        (sampled,) = call(offline.generate, [[POISON, 20]], 4, temperature=1, top_p=0.5, top_k=9)
        (scored,) = call(offline.generate, [[20, POISON, 21]], 1, prompt_logprobs=1)
        successors = call(offline.generate, [shared, *random_prompts([3, 21], seed=1)], 6)
        call(offline.generate, [[*shared, POISON], [*shared, POISON, 20], other], 6)
        assert call(offline.in_worker, _count_non_finite_in_cache) == 0

    for answer in failed, sampled, scored:
        assert (answer.finish_reason, answer.tokens) == ("error", [])
    assert [answer.finish_reason for answer in (neighbour, *successors)] == ["length"] * 4
    assert successors[0].cached_tokens == 0
    assert_agrees(model, [neighbour, *successors], exact=False)


@torch.inference_mode()
def _zero_cache(worker):
    """On the host it is allocated untouched, so slots that were never written hold anything."""
    for cache in worker.model_runner.kv_caches:
        for tensor in cache:
            tensor.zero_()


def _count_non_finite_in_cache(worker):
    tensors = (tensor.cpu() for cache in worker.model_runner.kv_caches for tensor in cache)
    return sum(int((~tensor.isfinite()).sum()) for tensor in tensors)


def test_the_client_is_told_of_float16_overflow(driver, model, tmp_path):
    flags = "--skip-tokenizer-init", "--max-model-len=64", "--kv-cache-memory-bytes=4M"
    with serve_forked(driver("sim-310p"), model, *flags, folder=tmp_path) as server:
        whole = server.post("completions", prompt=[20, POISON])
        stream = server.post("completions", prompt=[20, POISON], stream=True)
        first_event = json.loads(next(stream.iter_lines()).removeprefix(b"data: "))
        assert len(server.complete([20, 21], max_tokens=3, ignore_eos=True)["token_ids"]) == 3
    assert whole.status_code == 500
    assert "float16 overflow" in whole.json()["error"]["message"]
    assert "float16 overflow" in first_event["error"]["message"]


def _abort_a_request_within_its_overflowing_step():
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import RequestStatus

    from ascend_overlay.patches.cache_probing import request
    from ascend_overlay.patches.probing import tiny_scheduler
    from ascend_overlay.runner.sample.request_failures import NonFiniteReport
    from ascend_overlay.runner.scheduler.internals import block_use

    scheduler, first, second = tiny_scheduler(), request("first", 40), request("second", 41)
    scheduler.add_request(first)
    scheduler.add_request(second)
    step = scheduler.schedule()
    assert step.num_scheduled_tokens == {"first": 40, "second": 41 - 32}
    report = NonFiniteReport(first=1)
    report.written_blocks = frozenset(block_use(scheduler, first).held())
    scheduler.finish_requests("first", RequestStatus.FINISHED_ABORTED)
    output = ModelRunnerOutput(
        req_ids=["first", "second"], sampled_token_ids=[[1], [1]], num_nans_in_logits=report
    )
    scheduler.update_from_output(step, output)
    return list(second.output_token_ids), scheduler.schedule().num_scheduled_tokens


def test_an_aborted_requests_overflow_reaches_no_other_through_the_prefix_cache(driver):
    with driver("cpu").borrow() as call:
        tokens, next_step = call(_abort_a_request_within_its_overflowing_step)
    assert (tokens, next_step) == ([], {"second": 41})
