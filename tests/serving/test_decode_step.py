"""What a decode step asks of the card, eagerly and from graphs, and sampling there."""

import pytest
import torch

from ascend_overlay.simulator.chips import GRAPHS
from tests.serving.scenarios import case, running
from tests.support import offline
from tests.support.models import random_prompts, reference_logprobs
from tests.support.steps import SAMPLING, decode_steps

SMALL = {"kv_cache_memory_bytes": 2**26, "max_num_seqs": 40}
LOGGING = SMALL | {"max_model_len": 512, "worker_cls": "tests.support.logging_worker.LoggingWorker"}
REPLAYED = [1, 4, 8]
# One engine shows both ways, as it runs the batches above its graphs eagerly.
CASES = [
    case("sim-310p", "qwen3-deep", "auto", serving=True),
    case("sim-310p", "qwen3", "transformers", full=True),
    case("sim-310p", "llama", "auto"),
    case("sim-a2", "qwen3-deep", "auto", full=True),
]
(PROMPT,) = random_prompts([12], seed=0)


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, name, implementation = request.param
    options = SMALL | {"model_impl": implementation, "cudagraph_capture_sizes": REPLAYED}
    with running(driver(device), device, name, checkpoint(name), **options) as engine:
        yield engine


def assert_lean(step):
    assert step["synchronizations"] == step["copies_to_host"] == 1
    assert step["copies_to_device"] <= 2
    assert step["format_conversions"] == 0


@pytest.mark.parametrize("batch", [9, 24])
def test_an_eager_layer_takes_at_most_16_launches(llm, batch):
    for step in decode_steps(llm.call, batch, **SAMPLING["top-p and logprobs"]):
        assert_lean(step)
        first, *others = step["by_layer"]
        assert max(others) <= 16
        assert first <= 16 + 3  # it looks up the step's rotary angles for all
        fused = "npu_add_rms_norm", "npu_swiglu", "npu_apply_rotary_pos_emb"
        assert min(step["launches"][name] for name in fused) >= len(step["by_layer"])


@pytest.mark.parametrize("sampling", SAMPLING.values(), ids=SAMPLING)
@pytest.mark.parametrize("batch", [1, 5])
def test_a_replayed_step_launches_at_most_25_things(llm, batch, sampling):
    for step in decode_steps(llm.call, batch, **sampling):
        assert_lean(step)
        assert step["bytes_to_host"] <= 64 * batch
        assert sum(step["launches"].values()) <= 25
        layers = step["replayed"]["_npu_paged_attention"]
        assert layers >= 2
        assert step["graph_updates"] == layers * (llm.device == "sim-a2")


def test_padded_batches_agree_with_transformers_across_blocks(llm):
    for lengths in [126], [120, 3, 250], [5, 60, 127, 128, 255, 1]:
        llm.check(random_prompts(lengths, seed=len(lengths)), 10)


def test_a_seed_gives_the_same_tokens_beside_any_neighbours(llm):
    neighbours = [*SAMPLING.values(), {"repetition_penalty": 1.3}, {"logit_bias": {7: 100}}]
    neighbours = [options | {"max_tokens": 12} for options in neighbours * 2]
    for options in list(SAMPLING.values())[1:]:
        seeded = [options | {"seed": seed, "max_tokens": 6} for seed in (1, 2)]
        alone = [llm.call(offline.generate_each, [PROMPT], [each])[0].token_ids for each in seeded]
        together = llm.call(offline.generate_each, [PROMPT] * 14, neighbours + seeded)
        assert [answer.token_ids for answer in together[-2:]] == alone
        assert alone[0] != alone[1]
        assert set(together[5].token_ids) == {7}


def test_each_request_gets_its_own_logprobs_wherever_it_is_sampled(llm):
    asked = [
        {"logprobs": 2},
        {"logprobs": 4, "logit_bias": {7: 100}},
        {},
        {"logprob_token_ids": [3, 9]},
        {"logprobs": 6, "temperature": 1.5, "seed": 0},
    ]
    prompts = random_prompts([9] * len(asked), seed=1)
    options = [{"temperature": 0, "max_tokens": 8} | each for each in asked]
    answers = llm.call(offline.generate_each, prompts, options)
    for prompt, each, answer in zip(prompts, asked, answers, strict=True):
        assert (answer.logprobs is None) == (not each)
        expected = reference_logprobs(llm.model, prompt + list(answer.token_ids), 8)
        for token, found, row in zip(
            answer.token_ids, answer.logprobs or [], expected, strict=False
        ):
            others = found.keys() - {token}
            count = each.get("logprobs", 2)
            assert len(others) in (count, count - 1)
            if named := each.get("logprob_token_ids"):
                assert others == set(named) - {token}
            else:
                assert row[list(others)].min() > row.topk(count).values[-1] - 0.2
            error = torch.tensor([entry.logprob for entry in found.values()]) - row[list(found)]
            assert error.abs().max() < 0.2


def test_first_tokens_follow_the_models_distribution(llm):
    options = [{"temperature": 0.6, "top_k": 4, "max_tokens": 1, "seed": n} for n in range(300)]
    answers = llm.call(offline.generate_each, [PROMPT[:2]] * len(options), options)
    best = reference_logprobs(llm.model, [*PROMPT[:2], 0], 1)[0].topk(4)
    expected = (best.values / 0.6).softmax(0) * len(options)
    found = torch.tensor([answer.token_ids[0] for answer in answers])[:, None] == best.indices
    assert found.any(1).all()
    assert ((found.sum(0) - expected) ** 2 / expected).sum() < 16.3  # chi-squared, at 0.1%


def _spoil(setting):
    import dataclasses

    from ascend_overlay.simulator.card import CARD

    fields = {name: {GRAPHS} if name in setting else () for name in ("wrong_ops", "missing_ops")}
    CARD.settings = dataclasses.replace(CARD.settings, **fields)


@pytest.mark.parametrize(
    ("setting", "options", "warning"),
    [
        (["wrong_ops"], {}, "not from graphs: a replay differs from the eager step"),
        pytest.param(["missing_ops"], {}, "CANN cannot capture", marks=pytest.mark.full),
        ([], {"enforce_eager": True}, None),
        pytest.param(
            [], {"compilation_config": {"cudagraph_mode": "NONE"}}, None, marks=pytest.mark.full
        ),
    ],
)
def test_without_sound_graphs_steps_run_eagerly(driver, checkpoint, setting, options, warning):
    call = driver("sim-310p")
    call(offline.import_what_workers_need)
    call(_spoil, setting)
    options = options | LOGGING
    try:
        with running(call, "sim-310p", "qwen3", checkpoint("qwen3"), **options) as llm:
            llm.check(random_prompts([3, 130], seed=0), 6)
            steps = decode_steps(call, 1, **SAMPLING["top-k"])
            warnings = call(offline.in_worker, _warnings)
    finally:
        call(_spoil, [])
    assert not any(step["replayed"] for step in steps)
    assert max(steps[-1]["by_layer"]) <= 16
    assert [warning in line for line in warnings] == [True, True] * bool(warning)


def _warnings(worker):
    return worker.warnings


def _record_again_without_room(worker):
    runner = worker.model_runner
    runner.largest_step_bytes = 2**40
    runner.capture_decode_steps()
    return worker.warnings


@pytest.mark.full
def test_graphs_that_leave_no_room_for_a_step_are_dropped(driver, checkpoint):
    with offline.engine(driver("sim-310p"), checkpoint("qwen3"), **LOGGING) as call:
        (warning,) = call(offline.in_worker, _record_again_without_room)
        step = decode_steps(call, 1)[-1]
    assert "_npu_paged_attention" in set(step["launches"]) - set(step["replayed"])
    assert "no room for the largest step" in warning


def test_the_host_traces_no_model_that_reads_its_positions(driver, checkpoint):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 2.0}
    outgrown = {"rope_parameters": rope, "max_position_embeddings": 256}
    options = {"model_impl": "transformers", "hf_overrides": outgrown}
    with offline.engine(driver("cpu"), checkpoint("qwen2"), **LOGGING, **options) as call:
        (warning,) = call(offline.in_worker, _warnings)
    assert "depends on its inputs' values" in warning
