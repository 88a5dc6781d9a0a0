"""A float16 overflow fails its request wherever it happens, also on a chip that saturates."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import harness, offline
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts, tiny_config, unsettle

# Each of these tokens alone has a value in the channel of its number, which no layer writes to.
SITES = {
    "a layer's result, less a residual": 1,
    "an activation that the next layer scales down": 2,
    "an expert's result, before its routing weight": 3,
    "the residual sum alone": 4,
    "one rank's part of a result": 5,
}
IN_THE_LOGITS, LARGE_BUT_IN_RANGE = 6, 7
RESERVED = slice(0, 9)
TARGET = 8  # the channel that overflows
NEURON = 1277  # silu(10 * x) * x, where x is the square root of 128, which a norm leaves


@pytest.fixture(scope="module")
@torch.no_grad()
def model(tmp_path_factory):
    torch.manual_seed(0)
    config = tiny_config("qwen3-moe", mlp_only_layers=[0], hidden_size=128, num_hidden_layers=4)
    tiny = unsettle(AutoModelForCausalLM.from_config(config))
    embedding, layers = tiny.model.embed_tokens.weight, tiny.model.layers
    dense, moe = layers[0].mlp, layers[1].mlp
    gate_up, down = moe.experts.gate_up_proj, moe.experts.down_proj
    for weight in embedding.T, dense.down_proj.weight, *down, tiny.lm_head.weight:
        weight[RESERVED] = 0
    for layer in layers[2:]:  # so that each of two pipeline stages has experts
        layer.mlp.experts.down_proj[:, RESERVED] = 0
    for layer in layers:
        layer.self_attn.o_proj.weight[RESERVED] = 0
        layer.post_attention_layernorm.weight[RESERVED] = 1
    tiny.model.norm.weight[RESERVED] = 1
    moe.gate.weight[:, RESERVED] = 0
    for token in range(1, 8):
        embedding[token, token] = 4000

    def neuron(number, token, result, channel=TARGET, gate=10.0, up=1.0):
        dense.gate_proj.weight[number] = dense.up_proj.weight[number] = 0
        dense.gate_proj.weight[number, token], dense.up_proj.weight[number, token] = gate, up
        dense.down_proj.weight[:, number] = 0
        dense.down_proj.weight[channel, number] = result / NEURON

    neuron(1, 1, 1e5)
    embedding[1, TARGET] = -100
    neuron(2, 2, 1, gate=30, up=30)
    gate_up[0, 0] = gate_up[0, 32] = down[0, :, 0] = 0
    gate_up[0, 0, 3], gate_up[0, 32, 3], down[0, TARGET, 0] = 10, 1, 1e5 / NEURON
    moe.gate.weight[0, 3] = 0.02
    neuron(4, 4, 40000, channel=4)
    embedding[4, 4] = 40000
    neuron(5, 5, 1.4e5)
    neuron(200, 5, -60000)  # on the second of two ranks
    tiny.lm_head.weight[0, IN_THE_LOGITS] = 1e4
    neuron(7, LARGE_BUT_IN_RANGE, 60000)
    folder = tmp_path_factory.mktemp("overflowing")
    tiny.half().save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("sim-310p", {"tensor_parallel_size": 2}), id="sim-310p-tp"),
        pytest.param(("sim-310p", {}), id="sim-310p", marks=pytest.mark.full),
        pytest.param(
            ("sim-310p", {"pipeline_parallel_size": 2}), id="sim-310p-pp", marks=pytest.mark.full
        ),
        pytest.param(("sim-a2", {}), id="sim-a2", marks=pytest.mark.full),
    ],
)
def llm(request, driver, model):
    device, sizes = request.param
    options = {"max_model_len": 256, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 2**23}
    options |= {"cudagraph_capture_sizes": [4]} | sizes
    with offline.engine(driver(device), model, **options) as call:
        yield SimpleNamespace(call=call, device=device)


@pytest.mark.parametrize("token", SITES.values(), ids=SITES)
@pytest.mark.parametrize("sampling", [{}, {"repetition_penalty": 1.01}], ids=["card", "host"])
def test_an_overflow_at_any_token_fails_that_request_alone(llm, model, token, sampling):
    before, after, *others = random_prompts([5, 90, 3, 30], seed=token)
    # A decode step, a prompt's last token, and a token of a chunk that samples nothing.
    overflowing = [[token], [*before, token], [*before, token, *after]]
    answers = llm.call(offline.generate, [others[0], *overflowing, others[1]], 3, **sampling)
    assert [answer.finish_reason for answer in answers] == ["length", *["error"] * 3, "length"]
    assert_agrees(model, answers[::4], exact=False)
    (replayed,) = llm.call(offline.generate, [[token]], 3, **sampling)
    assert (replayed.finish_reason, replayed.tokens) == ("error", [])


def test_an_overflow_in_the_logits_counts_where_they_are_used(llm):
    def finish_reason(prompt, **options):
        return llm.call(offline.generate, [prompt], 1, **options)[0].finish_reason

    assert finish_reason([20, IN_THE_LOGITS]) == "error"
    assert finish_reason([IN_THE_LOGITS, 20]) == "length"
    assert finish_reason([IN_THE_LOGITS, 20], prompt_logprobs=0) == "error"


def test_a_large_value_that_fits_is_served(llm, model):
    answers = llm.call(offline.generate, [[20, LARGE_BUT_IN_RANGE, 21], [LARGE_BUT_IN_RANGE]], 3)
    assert_agrees(model, answers, exact=False)


def test_requests_that_share_an_overflowed_block_within_one_step_all_fail(driver, model):
    prefix, *ends = random_prompts([140, 3, 5], seed=0)
    bad = [*prefix[:50], 1, *prefix[50:]]
    prompts = [bad + end for end in ends]
    # These share a sound block, and the first overflows after it.
    prompts += [[*prefix, 1], prefix + ends[0]]
    options = {"max_model_len": 256, "kv_cache_memory_bytes": 2**23, "enforce_eager": True}
    with harness.load(driver("sim-310p"), model, max_num_batched_tokens=512, **options) as call:
        answers = call(offline.generate, prompts, 2)
        (again,) = call(offline.generate, prompts[1:2], 2)
    assert [answer.finish_reason for answer in answers] == [*["error"] * 3, "length"]
    assert again.finish_reason == "error"
    assert_agrees(model, answers[3:], exact=False)


class _ScalesInPlace(torch.nn.Module):
    """Overflows and then scales the result down in place, as DeepSeek's float16 code does."""

    class SaturatedNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return x * 0

    def __init__(self):
        super().__init__()
        self.norm = self.SaturatedNorm(128)

    def forward(self, num_tokens):
        x = torch.full((num_tokens, 128), 65504, dtype=torch.float16)
        output = self.norm(x)
        x *= 0.01
        return output


def _marks_after_a_first_pass_of(num_tokens):
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.devices.verification.confirm import FirstCandidates
    from ascend_overlay.runner import overflow

    current_device().open(0)
    model, config = _ScalesInPlace(), SimpleNamespace(multimodal_config=None)
    config.get_hidden_size = lambda: 128
    detector = overflow.OverflowDetector(model, config, FirstCandidates(current_device()))
    with mock.patch.object(overflow, "get_tp_group", return_value=SimpleNamespace(world_size=1)):
        detector.forward(lambda: model(num_tokens))
        return overflow.is_marked(detector.forward(lambda: model(2))).flatten().tolist()


@pytest.mark.parametrize("num_tokens", [2, 20_000], ids=["small", "too large to defer"])
def test_a_write_in_place_hides_no_overflow_whatever_the_first_pass(driver, num_tokens):
    with driver("cpu").borrow() as call:
        assert call(_marks_after_a_first_pass_of, num_tokens) == [True, True]
