"""Dense decoders through the offline LLM class, against transformers."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import offline
from tests.support.agreement import MEAN_LOGPROB_ERROR, assert_agrees
from tests.support.models import random_prompts, reference_logprobs

pytestmark = pytest.mark.serving

CHUNK = 160
CACHE_TOKENS = 1152


def _case(device, name, implementation="auto", full=False):
    marks = [pytest.mark.full] if full else []
    label = f"{device}-{name}-{implementation}"
    return pytest.param((device, name, implementation), id=label, marks=marks)


CASES = [
    case
    for device in ("cpu", "sim-310p", "sim-a2")
    for case in (
        _case(device, "llama"),
        _case(device, "qwen2"),
        _case(device, "qwen3"),
        _case(device, "smollm2", full=device != "cpu"),
        *(_case(device, name, "transformers", full=True) for name in ("llama", "qwen2", "qwen3")),
        *(_case(device, name, full=True) for name in ("qwen3-yarn", "head-256", "head-80")),
    )
]


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, name, implementation = request.param
    block_size = (
        16 if device == "cpu" else 64 if (device, name) == ("sim-310p", "head-256") else 128
    )
    options = {
        "model_impl": implementation,
        "max_model_len": 512,
        "max_num_batched_tokens": CHUNK,
        "num_gpu_blocks_override": CACHE_TOKENS // block_size + 1,
    }
    model = checkpoint(name)
    with offline.engine(driver(device), model, **options) as call:

        def check(prompts, max_tokens):
            answers = call(offline.generate, prompts, max_tokens)
            assert [len(answer.tokens) for answer in answers] == [max_tokens] * len(prompts)
            assert_agrees(model, answers, exact=device == "cpu")
            return answers

        yield SimpleNamespace(
            call=call, check=check, device=device, name=name, model=model, block_size=block_size
        )


def test_concurrent_prompts_across_block_and_chunk_boundaries(llm):
    lengths = [1, 2, 15, 16, 17, 127, 128, 129, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 1]
    llm.check(random_prompts(lengths, seed=1), 8)


def test_cold_then_warm_prefix_cache(llm):
    prefix, first, second = random_prompts([260, 9, 30], seed=2)
    (cold,) = llm.check([prefix + first], 8)
    warm = llm.check([prefix + first, prefix + second], 8)
    assert cold.cached_tokens == 0
    assert [answer.cached_tokens for answer in warm] == [256, 256]


def test_forced_preemption(llm):
    before = llm.call(offline.preemptions)
    # All eight fit at first, and then outgrow the cache together.
    llm.check(random_prompts([118] * 8, seed=3), 40)
    assert llm.call(offline.preemptions) > before


def test_prompt_logprobs_across_chunks(llm):
    (prompt,) = random_prompts([CHUNK + 40], seed=4)
    (answer,) = llm.call(offline.generate, [prompt], 1, prompt_logprobs=0)
    expected = reference_logprobs(llm.model, prompt, len(prompt) - 1)
    error = expected[range(len(expected)), prompt[1:]] - torch.tensor(answer.prompt_logprobs)
    assert error.abs().mean() < (1e-3 if llm.device == "cpu" else MEAN_LOGPROB_ERROR)


def test_cache_is_separate_k_and_v_of_the_planned_size(llm):
    facts = llm.call(offline.in_worker, offline.cache_facts)
    assert facts["block_size"] == llm.block_size
    assert facts["allocations"] == 2 * (30 if llm.name == "smollm2" else 2)
    assert facts["bytes"] == facts["planned_bytes"]


def test_vllm_dispatches_to_the_devices_kernels(llm):
    if llm.device == "cpu":
        assert llm.call(offline.in_worker, _linear_layouts) == ["torch._mkldnn"]
        return
    llm.call(offline.in_worker, offline.take_counters)
    llm.check(random_prompts([CHUNK + 20], seed=5), 16)
    counts = llm.call(offline.in_worker, offline.take_counters)
    native = llm.call(offline.in_worker, offline.model_class) != "TransformersForCausalLM"

    steps, layers = 17, 30 if llm.name == "smollm2" else 2
    head_norms = 0 if llm.name in ("llama", "qwen2", "smollm2") else 2 * layers
    # The Transformers backend adds the residual itself.
    fused_norms = 2 * layers if native else 0
    fits_kernels = llm.name != "head-80"
    expected = {
        "_npu_reshape_and_cache": steps * layers,
        "_npu_paged_attention": (steps - 2) * layers,
        "npu_rms_norm": steps * (2 * layers + 1 + head_norms - fused_norms),
        "npu_add_rms_norm": steps * fused_norms,
        "npu_swiglu": steps * layers * fits_kernels,
        "npu_apply_rotary_pos_emb": steps * layers * (fits_kernels and llm.name != "head-256"),
    }
    if llm.device == "sim-310p":
        expected |= {"_npu_flash_attention_v3": layers, "_npu_paged_attention_splitfuse_v2": layers}
    else:
        # Head size 128 has it for both chunks; a smaller one, padded, for the first.
        chunks = {"qwen3": 2, "head-256": 0}.get(llm.name, 1)
        expected["npu_fused_infer_attention_score"] = chunks * layers
    ran = {name: count for name, count in counts["launches"].items() if "aten::" not in name}
    assert ran == {name: count for name, count in expected.items() if count}
    assert counts["nz_matmuls"] == steps * (4 * layers + 1) * (llm.device == "sim-310p")
    assert counts["format_conversions"] == 0


def _linear_layouts(worker):
    weights = worker.get_model().named_parameters()
    return sorted({str(w.layout) for name, w in weights if w.dim() == 2 and "embed" not in name})
