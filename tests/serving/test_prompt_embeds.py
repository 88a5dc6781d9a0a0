"""Prompts that are given as embeddings, against transformers."""

from types import SimpleNamespace
from unittest import mock

import pytest

from ascend_overlay.errors import OverlayError
from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import DEVICES, case
from tests.support import harness, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts
from tests.support.prompt_embeds import assert_embeds_agree, random_embeds

OPTIONS = {"enable_prompt_embeds": True, "max_model_len": 256, "max_num_batched_tokens": 64}
OPTIONS["cudagraph_capture_sizes"] = [4]
CASES = [
    *(case(device, "qwen3", full=device != "sim-310p") for device in DEVICES),
    *(case("sim-a2", name, full=True) for name in ("llama", "qwen3.5-moe")),
    *(case("cpu", name, full=True) for name in ("gemma3", "qwen3-next")),
    case("sim-a2", "qwen3", "drafts", full=True),
    case("sim-310p", "qwen3", "tp", full=True),
    case("cpu", "qwen3", "pp", full=True),
]
_MORE = {
    "drafts": {"speculative_config": speculation.NGRAM},
    "tp": {"tensor_parallel_size": 2, "kv_cache_memory_bytes": 2**25},
    "pp": {"pipeline_parallel_size": 2},
}


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, name, way = *request.param[:2], request.param[-1]
    start = offline.engine if way in ("tp", "pp") else harness.load
    with start(driver(device), checkpoint(name), **OPTIONS | _MORE.get(way, {})) as call:

        def check(prompts):
            answers = call(offline.generate, prompts, 5)
            for prompt, answer in zip(prompts, answers, strict=True):
                if isinstance(prompt, dict):
                    assert_embeds_agree(checkpoint(name), prompt, answer, exact=device == "cpu")
                else:
                    assert_agrees(checkpoint(name), [answer], exact=device == "cpu")
            return [answer.cached_tokens for answer in answers]

        yield SimpleNamespace(call=call, check=check, device=device, way=way)


def test_chunks_beside_other_requests(llm):
    assert llm.check([random_embeds(65, 1)]) == [0]  # whose last chunk looks like a decode
    llm.check([random_embeds(1, 2), *random_prompts([70], 0), random_embeds(150, 3, tokens=3)])


def test_the_prefix_cache_knows_them_by_content(llm):
    first, mixed = random_embeds(140, 4), random_embeds(140, 4)
    mixed |= {"prompt_token_ids": [0] * 140, "prompt_is_token_ids": [True] + [False] * 139}
    as_doubles = {"prompt_embeds": first["prompt_embeds"].double()}
    prompts = first, as_doubles, random_embeds(140, 5), mixed, [0] * 140
    hits = [llm.check([prompt])[0] for prompt in prompts]
    assert hits == [0, 128, 0, 0, 0]


def test_decode_steps_are_replayed(llm):
    prompts = [random_embeds(30, 6), *random_prompts([3], 2)]  # with no near tie between experts
    llm.check(prompts)
    if llm.device != "cpu" and llm.way not in _MORE:  # else the steps are not counted so
        assert_replays_like_eager_steps(llm, prompts, 5)


def test_a_bad_prompt_is_refused_alone(llm):
    good = random_embeds(4, 7)
    embeds, ids = good["prompt_embeds"], {"prompt_token_ids": [1, 2, 3, 10**6]}
    for prompt, options, reason in [
        ({"prompt_embeds": embeds[:, 1:]}, {}, "must be floats of shape"),
        ({"prompt_embeds": embeds.long()}, {}, "must be floats of shape"),
        ({"prompt_embeds": embeds / 0}, {}, "must be finite"),
        (good | ids, {}, "only together"),
        (good | ids | {"prompt_is_token_ids": [True] * 4}, {}, "holds the id 1000000"),
        (good, {"prompt_logprobs": 1}, "prompt_logprobs"),
    ]:
        assert reason in llm.call(_refusal, prompt, options)
    llm.check([good])


def _refusal(prompt, options):
    from vllm.exceptions import VLLMValidationError

    with pytest.raises(VLLMValidationError) as raised:
        offline.generate([prompt], 1, **options)
    return str(raised.value)


@pytest.mark.full
def test_a_multimodal_model(driver, checkpoint):
    from tests.support import vision

    model, (tokens,) = checkpoint("qwen3-vl"), random_prompts([70], seed=0)
    table = vision._reference(str(model))[0].get_input_embeddings().weight.detach()
    options = OPTIONS | {"skip_tokenizer_init": False, "skip_mm_profiling": True}
    with harness.load(driver("sim-a2"), model, **options) as call:
        expected, found = call(offline.generate, [tokens, {"prompt_embeds": table[tokens]}], 5)
    assert found.tokens == expected.tokens
    assert found.logprobs == pytest.approx(expected.logprobs, abs=0.05)


@pytest.mark.full
def test_a_model_that_takes_embeddings_otherwise_is_refused(driver, checkpoint):
    refusal = pytest.raises(OverlayError, match="same output for tokens and for their embeddings")
    with refusal, driver("cpu").borrow() as call:
        call(_load_with_other_embeddings, str(checkpoint("qwen3")))


def _load_with_other_embeddings(model):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    with mock.patch.object(
        Qwen3ForCausalLM, "embed_input_ids", lambda self, x: -self.model.embed_input_ids(x)
    ):
        harness._load(model, OPTIONS)
