"""Vision-language models, with M-RoPE, against transformers."""

from types import SimpleNamespace

import pytest
import torch

from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import CHUNK, DEVICES, case
from tests.support import harness, offline
from tests.support.agreement import assert_matches
from tests.support.vision import VISION, picture, prompt, reference_logprobs, with_embeddings

CASES = [case(device, name) for name in VISION for device in DEVICES]


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, name = request.param
    model, is_hybrid = checkpoint(name), name.startswith("qwen3.5")
    block_size = 64 if is_hybrid and device == "sim-310p" else 128
    options = {
        "skip_tokenizer_init": False,
        "max_model_len": 512,
        "max_num_batched_tokens": CHUNK,
        "limit_mm_per_prompt": {"image": 2, "video": 0},
        "block_size": block_size,
        "num_gpu_blocks_override": 768 // block_size + 1 + 5 * is_hybrid,
    }
    with harness.load(driver(device), model, **options) as call:

        def check(requests, max_tokens=8):
            # Drawn as text, a picture's mark would be one to transformers.
            answers = call(offline.generate, requests, max_tokens, logit_bias={3: -100, 4: -100})
            for asked, answer in zip(requests, answers, strict=True):
                expected = reference_logprobs(model, asked, answer).clone()
                expected[:, 3:5] = -100
                assert_matches(answer, expected, exact=device == "cpu")
            return answers

        patch = 14 if name == "qwen2.5-vl" else 16
        yield SimpleNamespace(call=call, check=check, device=device, patch=patch)


def test_pictures_of_several_sizes_beside_plain_text(llm):
    wide, tall, small = picture(330, 130, 0), picture(100, 390, 1), picture(64, 64, 2)
    across_chunks = prompt(CHUNK - 20, picture(380, 380, 3), 4, seed=0)
    llm.check(
        [
            across_chunks,
            prompt(wide, 5, tall, 3, seed=10),
            prompt(9, seed=20),
            prompt(2, small, 1, seed=30),
        ]
    )


def test_m_rope_runs_on_the_chips_operator(llm):
    assert llm.call(offline.in_worker, _mrope_kernel) == (
        "npu_mrope" if llm.device == "sim-a2" else "torch"
    )
    if llm.device != "cpu":
        llm.call(offline.in_worker, offline.take_counters)
        llm.check([prompt(2, picture(64, 64, 2), 1, seed=31)], 2)
        ran = llm.call(offline.in_worker, offline.take_counters)["kernels"]
        assert ("npu_mrope" if llm.device == "sim-a2" else "npu_apply_rotary_pos_emb") in ran


def _mrope_kernel(worker):
    return worker.model_runner.resolver.names()["mrope"]


def test_the_prefix_cache_tells_pictures_apart(llm):
    first, second = (prompt(4, picture(250, 250, seed), 220, seed=40) for seed in (4, 5))
    answers = [llm.check([request])[0] for request in (first, first, second)]
    assert [answer.cached_tokens for answer in answers] == [0, 256, 0]
    assert answers[0].tokens != answers[2].tokens


def test_decodes_after_a_picture_are_replayed(llm):
    if llm.device != "cpu":  # M-RoPE's positions now lag behind the tokens' places
        requests = [prompt(2, picture(130, 130, 9), 3, seed=60), prompt(5, seed=70)]
        assert_replays_like_eager_steps(llm, requests, 4, logit_bias={3: -100, 4: -100})


def test_forced_preemption(llm):
    before = llm.call(offline.preemptions)
    side = 16 * llm.patch  # 64 tokens, so that each prompt ends just short of a block
    llm.check([prompt(3, picture(side, side, 6 + n), 55, seed=50 + 5 * n) for n in range(6)], 12)
    assert llm.call(offline.preemptions) > before


def test_an_overflow_in_the_encoder_fails_only_its_own_request(llm):
    if llm.device != "sim-310p":  # the others compute in a type that has the range
        return
    requests = [prompt(2, picture(n * llm.patch, 6 * llm.patch, 30), 3, seed=70) for n in (4, 6, 8)]
    llm.call(offline.in_worker, _overflow_once_in_the_widest_but_one)
    answers = llm.call(offline.generate, requests, 2)
    llm.call(offline.in_worker, _remove_hooks)
    assert [answer.finish_reason for answer in answers] == ["length", "error", "length"]


def _overflow_once_in_the_widest_but_one(worker):
    """Scales one patch of each image that is 6 patches wide, before the first block's MLP."""
    encoder, rows = worker.get_model().visual, []

    def find_rows(_, args, kwargs):
        grids = torch.as_tensor(kwargs["grid_thw"])
        rows[:] = (grids.prod(1).cumsum(0) - 1)[grids[:, 2] == 6].tolist()

    def scale(_, inputs):
        for row in rows:
            inputs[0][row].mul_(60000).mul_(10)

    last = [x for x in encoder.blocks[0].mlp.children() if hasattr(x, "input_size")][-1]
    worker.hooks = [
        encoder.register_forward_pre_hook(find_rows, with_kwargs=True),
        last.register_forward_pre_hook(scale),
    ]


def _remove_hooks(worker):
    for hook in worker.hooks:
        hook.remove()


def test_the_encoder_runs_on_the_chips_operator(llm):
    if llm.device == "cpu":
        assert llm.call(offline.in_worker, _encoder_layers) == ["DeviceEncoderAttention"] * 2
        return
    operator = {"sim-310p": "_npu_flash_attention_unpad"}.get(
        llm.device, "npu_fused_infer_attention_score"
    )

    def launches(request):
        llm.call(offline.in_worker, offline.take_counters)
        llm.check([request])
        return llm.call(offline.in_worker, offline.take_counters)["launches"].get(operator, 0)

    assert launches(prompt(picture(90, 90, 20), 3, seed=90)) == launches(prompt(9, seed=95)) + 2


def _encoder_layers(worker):
    names = (type(layer).__name__ for layer in worker.get_model().modules())
    return [name for name in names if name.endswith("EncoderAttention")]


@pytest.mark.full
def test_an_encoder_on_each_rank_and_a_clients_own_embeddings(driver, checkpoint):
    model, asked = checkpoint("qwen2.5-vl"), prompt(4, picture(120, 90, 7), 6, seed=99)
    options = {
        "skip_tokenizer_init": False,
        "max_model_len": 512,
        "kv_cache_memory_bytes": 2**23,
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "tensor_parallel_size": 2,
        "mm_encoder_tp_mode": "data",
        "enable_mm_embeds": True,
    }
    with offline.engine(driver("sim-a2"), model, **options) as call:
        for request in asked, with_embeddings(model, asked):
            (answer,) = call(offline.generate, [request], 4)
            assert_matches(answer, reference_logprobs(model, asked, answer), exact=False)
