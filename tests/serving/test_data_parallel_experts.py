"""Engines that exchange tokens for their experts give what one engine gives."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from ascend_overlay.errors import OverlayError
from ascend_overlay.settings import EXCHANGE
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import GRAPH_UPDATES
from tests.serving.replays import MAX_LAUNCHES
from tests.serving.test_overflow import SITES
from tests.serving.test_overflow import model as overflowing  # noqa: F401
from tests.support import lockstep, quantized_agreement
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts, tiny_config, unsettle
from tests.support.stepping import Planned

OPTIONS = {
    "max_model_len": 256,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**24,
    "cudagraph_capture_sizes": [1, 4],
}
EP, TP = {"enable_expert_parallel": True}, {"tensor_parallel_size": 2}
SPLITS = {
    "dp": {},
    "ep": EP | {"enable_ep_weight_filter": True, "all2all_backend": "deepep_low_latency"},
    "tp": TP,
    "tp-ep": TP | EP,
    "pp-ep": EP | {"pipeline_parallel_size": 2},
}
GATHERED, DIRECT = "all-gather", "all-to-all,dispatch"
IN_CI = {
    ("cpu", "deepseek-v3", "tp-ep", DIRECT): [pytest.mark.serving],
    ("sim-a2", "qwen3-moe", "ep", DIRECT): [],
}
MATRIX = [
    *IN_CI,
    ("cpu", "qwen3.5-moe", "dp", GATHERED),
    *(("cpu", name, "ep", DIRECT) for name in ("qwen3-moe", "deepseek-v3")),
    *(("cpu", name, "tp-ep", DIRECT) for name in ("qwen3-moe", "qwen3.5-moe", "qwen3-next")),
    ("cpu", "granite", "tp-ep", DIRECT),
    ("cpu", "qwen2-moe", "tp-ep", GATHERED),
    ("cpu", "deepseek-v3", "tp", GATHERED),
    ("cpu", "gpt-oss", "tp", GATHERED),  # whose experts have biases
    ("cpu", "gpt-oss", "tp-ep", DIRECT),
    ("cpu", "glm4-moe", "tp-ep", DIRECT),
    ("sim-a2", "qwen2-moe", "tp-ep", DIRECT),
    ("sim-a2", "deepseek-v3", "tp-ep", DIRECT),
    ("sim-a2", "qwen3-moe", "pp-ep", DIRECT),
    ("sim-a2", "qwen3.5-moe", "tp-ep", GATHERED),
    ("sim-310p", "qwen3-moe", "tp", GATHERED),
]


@pytest.fixture(scope="module")
def choosing_all(tmp_path_factory):
    """In 16 bits a near tie would send a token to another expert, so here each takes them all."""

    @cache
    def save(name):
        changes = {"num_experts_per_tok": 8, "moe_intermediate_size": 64}  # 16 for each of four
        if name.startswith("deepseek"):
            changes |= {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
            changes["num_hidden_layers"] = 3  # so that one layer hands split tokens to the next
        torch.manual_seed(0)
        tiny = unsettle(AutoModelForCausalLM.from_config(tiny_config(name, **changes)))
        tiny.half().save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    return save


def _requests(lengths, max_tokens, seed, arrives=0):
    options = {"max_tokens": max_tokens, "logprobs": 0}
    return [Planned(prompt, options, arrives) for prompt in random_prompts(lengths, seed)]


def _serve_each_way(call, counting):
    """Return the answers, and each step's pair of counters."""
    served = [
        call.serve(*planned, counting=counting)
        for planned in (
            (_requests([1, 17, 30], 5, seed=0), _requests([70], 5, seed=1)),  # both busy
            ([], _requests([1], 5, seed=2)),  # one idle, and steps of a single token
            (_requests([4, 5], 7, seed=3), _requests([140], 2, seed=4, arrives=2)),  # one prefills
        )
    ]
    answers = [answer for pair in served for each in pair for answer in each.answers]
    assert len(answers) == 8
    steps = [
        pair for first, second in served for pair in zip(first.steps, second.steps, strict=True)
    ]
    assert sum(first["is_dummy"] and not second["is_dummy"] for first, second in steps) >= 5
    return answers, steps


def _is_replayed(step):
    return "npu_grouped_matmul" in step["replayed"]


def _assert_one_wait_a_step(steps):
    """A worker's output thread waits for a step's tokens during that step, or during the next."""
    owed = 0
    for step in steps:
        allowed = owed + (not step["is_dummy"])
        waits = step["waits"] if _is_replayed(step) else 0  # an eager exchange has its own
        assert waits <= allowed
        owed = not step["is_dummy"] and waits < allowed


@pytest.mark.parametrize(
    ("device", "name", "split", "ways"),
    [pytest.param(*case, marks=IN_CI.get(case, [pytest.mark.full])) for case in MATRIX],
)
def test_two_engines_give_one_engines_result(
    driver, checkpoint, choosing_all, device, name, split, ways
):
    exact = device == "cpu"
    model = checkpoint(name) if exact else choosing_all(name)
    with lockstep.forks(driver(device), **{EXCHANGE: ways}) as call:
        call.start(model, **OPTIONS, **SPLITS[split])
        answers, steps = _serve_each_way(call, counting=not exact)
    assert_agrees(model, answers, exact)
    if exact:
        return
    assert all(_is_replayed(first) == _is_replayed(second) for first, second in steps)
    replays = [step for pair in steps for step in pair if _is_replayed(step)]
    assert sum(not step["is_dummy"] for step in replays) >= 12
    assert sum(step["is_dummy"] for step in replays) >= 5
    for step in replays:
        assert sum(step["launches"].values()) <= MAX_LAUNCHES, step["launches"]
        assert ("dispatch" in step["collectives"]) == (ways == DIRECT)
    for own in zip(*steps, strict=True):
        _assert_one_wait_a_step(own)
    used = {name for pair in steps for step in pair for name in step["collectives"]}
    assert ("all_to_all" in used) == (ways == DIRECT)
    if ways == GATHERED:
        assert ("reduce_scatter" in used) == (device == "sim-a2")


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "split", "ways"), [("deepseek-v3", "dp", GATHERED), ("deepseek-v3.2", "tp-ep", DIRECT)]
)
def test_quantized_experts_beside_shared_ones(driver, export, name, split, ways):
    model = export(name)
    with lockstep.forks(driver("sim-a2"), **{EXCHANGE: ways}) as call:
        call.start(model, **OPTIONS, **SPLITS[split])
        answers, steps = _serve_each_way(call, counting=True)
    error = quantized_agreement.end_to_end_error(model, answers, int8_cache=True)
    assert error < quantized_agreement.MEAN_LOGPROB_ERROR
    assert any("npu_grouped_matmul_swiglu_quant" in step["replayed"] for step, _ in steps)


@pytest.mark.parametrize(
    ("device", "split", "ways"),
    [
        ("sim-310p", "dp", GATHERED),
        pytest.param("sim-a2", "tp-ep", DIRECT, marks=pytest.mark.full),
    ],
)
def test_an_overflow_fails_its_request_and_no_other_engines(
    driver,
    overflowing,  # noqa: F811
    device,
    split,
    ways,
):
    def with_token(token):
        before, after = _requests([5, 4], 3, seed=token)
        return before._replace(prompt=[*before.prompt, token, *after.prompt])

    sites = [with_token(token) for token in SITES.values()]
    lone = Planned([SITES["an expert's result, before its routing weight"]], sites[0].options, 1)
    with lockstep.forks(driver(device), **{EXCHANGE: ways}) as call:
        call.start(overflowing, **OPTIONS | {"max_num_seqs": 8}, **SPLITS[split])
        # Both prefill as many tokens, so that a row taken for the same row here would show.
        eager = call.serve([*sites, *_requests([10], 3, seed=1)], _requests([10] * 6, 3, seed=3))
        replayed = call.serve(_requests([9], 4, seed=5), [lone], counting=True)
    assert _is_replayed(replayed[1].steps[1])
    answers = [answer for each in (*eager, *replayed) for answer in each.answers]
    reasons = [answer.finish_reason for answer in answers]
    assert reasons == ["error"] * 5 + ["length"] * 8 + ["error"]
    assert_agrees(overflowing, answers[5:-1], exact=False)


@pytest.mark.full
def test_a_graph_that_fails_on_one_engine_is_dropped_by_both(driver, choosing_all):
    model = choosing_all("qwen3-moe")
    with lockstep.forks(driver("sim-a2")) as call:
        # A fault that left out collectives would end start-up instead, at the trial's deadline.
        call.each(_make_wrong, [(), (GRAPH_UPDATES,)])
        call.start(model, **OPTIONS, **EP)
        answers, steps = _serve_each_way(call, counting=True)
    assert_agrees(model, answers, exact=False)
    assert not any(_is_replayed(step) for pair in steps for step in pair)


def _make_wrong(*names):
    CARD.settings = replace(CARD.settings, wrong_ops=frozenset(names))


def test_engines_with_other_flags_are_refused(driver, checkpoint):
    model = str(checkpoint("qwen3-moe"))
    draft = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    switches = "enable_prompt_embeds", "enable_lora", "use_fp64_gumbel"
    other = dict.fromkeys(switches, True) | {"max_num_seqs": 2, "speculative_config": draft}
    with (
        lockstep.forks(driver("cpu")) as call,
        pytest.raises(OverlayError, match=r"differ in .*--max-num-seqs \(4 and 2\)") as error,
    ):
        call.each(lockstep.start, [(model, OPTIONS), (model, OPTIONS | other)])
    for name in switches:
        error.match(rf"--{name.replace('_', '-')} \(False and True\)")
    error.match(r"the draft's method \(None and ngram\)")


@pytest.mark.serving
@pytest.mark.parametrize(
    ("name", "impl", "is_split"),
    [
        ("qwen3-moe", "auto", True),
        ("qwen3-moe", "transformers", False),
        ("qwen2-moe", "auto", False),
    ],
)
def test_sequence_parallelism_is_only_for_compared_models(driver, checkpoint, name, impl, is_split):
    options = TP | EP | {"model_impl": impl, "all2all_backend": "deepep_low_latency"}
    assert driver("cpu")(_uses_sequence_parallelism, str(checkpoint(name)), options) == is_split


def _uses_sequence_parallelism(model, options):
    from vllm import EngineArgs

    arguments = EngineArgs(model, skip_tokenizer_init=True, data_parallel_size=2, **options)
    parallel = arguments.create_engine_config().parallel_config
    assert parallel.all2all_backend != options["all2all_backend"]
    return parallel.use_sequence_parallel_moe
