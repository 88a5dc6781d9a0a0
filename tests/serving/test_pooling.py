"""Embedding and reranking models, against transformers."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from transformers import AutoTokenizer
from vllm.config import PoolerConfig

from tests.serving.scenarios import CHUNK, DEVICES, case
from tests.support import harness, offline
from tests.support.agreement import MEAN_LOGPROB_ERROR
from tests.support.models import random_prompts
from tests.support.pooling import (
    MINILM,
    MS_MARCO,
    POOLING,
    add_dense_module,
    reference,
    save_pooling_model,
)
from tests.support.processes import overlay_on
from tests.support.server import serve, serve_forked

CASES = [case(device, name) for name in POOLING for device in DEVICES]
TEXTS = [
    "How many people live in Berlin?",
    "Berlin had about 3.7 million inhabitants when they were last counted.",
    "A cake needs flour, eggs and an oven.",
]


def _assert_close(found, expected, device):
    """Embeddings have length one, and scores are compared as logprobs."""
    error = (torch.as_tensor(found) - expected).norm(dim=-1)
    assert error.max() < (1e-4 if device == "cpu" else MEAN_LOGPROB_ERROR), error


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, name = request.param
    model, scores, causal = checkpoint(name), name.endswith("rerank"), name.startswith("qwen3")
    options = {"runner": "pooling", "max_model_len": 400, "skip_tokenizer_init": False}
    if causal:
        options |= {"max_num_batched_tokens": CHUNK, "kv_cache_memory_bytes": 2**22}

    def expected(prompt):
        output = reference(model, scores)(torch.tensor([prompt]))
        if scores:
            return functional.logsigmoid(output.logits[0])
        return functional.normalize(output.last_hidden_state[0, -1 if causal else 0], dim=0)

    with harness.load(driver(device), model, **options) as call:

        def check(prompts):
            values, cached = call(offline.pool, prompts, "classify" if scores else "embed")
            found = torch.tensor(values).log() if scores else values
            _assert_close(found, torch.stack(list(map(expected, prompts))), device)
            return cached

        yield SimpleNamespace(call=call, check=check, device=device, causal=causal)


def test_concurrent_prompts_and_then_the_same_again(llm):
    prompts = random_prompts([1, 2, 17, 17, 128, CHUNK + 1, 260], seed=0)
    assert llm.check(prompts) == [0] * 7
    # An encoder's every token depends on those after it, so it has no prefix to reuse.
    assert llm.check(prompts)[-1] == 256 * llm.causal

    if llm.device != "cpu":
        launches = llm.call(offline.in_worker, offline.take_counters)["launches"]
        on_310p = "_npu_flash_attention_v3" if llm.causal else "_npu_flash_attention_unpad"
        assert (
            launches[on_310p if llm.device == "sim-310p" else "npu_fused_infer_attention_score"] > 4
        )


@pytest.mark.parametrize(
    "way",
    [
        case(device, task, full=(device, task) != ("sim-310p", "embed"))
        for device in DEVICES
        for task in ("embed", "token_embed")
    ],
)
def test_a_sentence_transformers_dense_module_is_applied(driver, tmp_path, way):
    (device, task), (prompt,) = way, random_prompts([17], seed=0)
    save_pooling_model("bert-embed", tmp_path)
    project = add_dense_module(tmp_path, 128, 48)
    options = {"skip_tokenizer_init": False, "pooler_config": PoolerConfig(task=task)}
    with harness.load(driver(device), tmp_path, **options) as call:
        (found,), _ = call(offline.pool, [prompt], task)
    states = reference(tmp_path, False)(torch.tensor([prompt])).last_hidden_state[0]
    projected = project(states.mean(0) if task == "embed" else states)
    _assert_close(found, functional.normalize(projected, dim=-1), device)


def test_an_overflow_fails_its_request_alone(driver, tmp_path):
    save_pooling_model("bert-embed", tmp_path, overflowing=7)
    flags = "--runner=pooling", "--dtype=float16"
    with serve_forked(driver("sim-310p"), tmp_path, *flags, folder=tmp_path) as server:
        failed, sound = (server.post("embeddings", input=[20, token]) for token in (7, 8))
    assert (failed.status_code, sound.status_code) == (500, 200)
    assert "float16 overflow" in failed.text


@pytest.mark.parametrize(
    "device", ["sim-310p", *(pytest.param(d, marks=pytest.mark.full) for d in ("cpu", "sim-a2"))]
)
def test_a_real_embedding_model(driver, device):
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    prompts = tokenizer(TEXTS)["input_ids"]
    with offline.engine(driver(device), MINILM, skip_tokenizer_init=False) as call:
        found, _ = call(offline.pool, prompts, "embed")
    states = (reference(MINILM, False)(torch.tensor([ids])).last_hidden_state[0] for ids in prompts)
    _assert_close(found, functional.normalize(torch.stack([x.mean(0) for x in states])), device)


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
def test_a_real_reranker_through_the_server(tmp_path, device):
    query, *documents = TEXTS
    with serve(MS_MARCO, env=overlay_on(device), folder=tmp_path) as server:
        results = server.post("rerank", query=query, documents=documents).json()["results"]
    pairs = AutoTokenizer.from_pretrained(MS_MARCO)(
        [query] * 2, documents, padding=True, return_tensors="pt"
    )
    assert [result["index"] for result in results] == [0, 1]
    found = [[result["relevance_score"]] for result in results]
    _assert_close(found, reference(MS_MARCO, True)(**pairs).logits, device)
