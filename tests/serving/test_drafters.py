"""Drafters with a model: their drafts against an uncached reference, and the text with none."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.serving.replays import MAX_LAUNCHES, stop_watching, watch
from tests.serving.scenarios import DEVICES, case
from tests.support import block_drafts, harness, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.drafting import DRAFTS, MAX_LEN, OPTIONS, assert_drafts_agree, recorded
from tests.support.drafts import save_pair
from tests.support.models import letter_tokenizer, random_prompts, tiny_config

PAIRS = [
    *(("mtp", name) for name in ("deepseek-v3", "deepseek-v3.2", "glm4-moe", "glm5-shared")),
    *(("mtp", name) for name in ("qwen3-next", "qwen3.5", "qwen3.5-moe")),
    ("eagle", "llama"),
    # Its windows make several cache groups, of other pages than the draft's.
    ("eagle", "gpt-oss"),
    ("eagle3", "llama"),
    ("eagle3", "qwen3"),
    ("draft_model", "qwen3"),
    ("dflash", "qwen3"),
    ("dspark", "qwen3"),
]
SPARSE = "deepseek-v3.2", "glm5-shared"  # which the 310P does not serve
# `test_quantized_families` has MTP for GLM-4.5, and for DeepSeek-V3 on `sim-a2`.
IN_CI = {
    ("cpu", "dspark", "llama"),
    ("cpu", "eagle", "llama"),
    ("cpu", "mtp", "glm5-shared"),
    ("sim-310p", "dflash", "qwen3"),
    ("sim-310p", "eagle3", "qwen3"),
    ("sim-310p", "mtp", "qwen3.5"),
}
SERVING = {("sim-310p", "eagle3", "qwen3"), ("cpu", "dspark", "llama")}
# The variants in `block_drafts`, and drafts with full K and V for a target with MLA.
VARIANTS = [
    ("cpu", "dflash", "qwen3.5"),
    ("cpu", "dspark", "llama"),
    ("sim-a2", "dflash", "deepseek-v3"),
    ("sim-a2", "eagle3", "deepseek-v3"),
]
CASES = [
    case(*each, full=each not in IN_CI, serving=each in SERVING)
    for each in (*((device, *pair) for device in DEVICES for pair in PAIRS), *VARIANTS)
    if not (each[0] == "sim-310p" and each[2] in SPARSE)
]
# They cross a block while decoding, a chunk, and reach --max-model-len.
PROMPTS = random_prompts([1, 122, MAX_LEN - 9], seed=1)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    saved = {}

    def save(method, name):
        if (method, name) not in saved:
            folder, config = save_pair(method, name, tmp_path_factory.mktemp(name))
            letter_tokenizer().save_pretrained(folder)
            saved[method, name] = folder, config | {"num_speculative_tokens": DRAFTS}
        return saved[method, name]

    return save


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, pair):
    device, method, name = request.param
    folder, config = pair(method, name)
    options, llm = OPTIONS, SimpleNamespace(device=device, method=method, folder=folder)
    if (device, name) == ("sim-310p", "gpt-oss"):
        options = OPTIONS | {"block_size": 64}  # which vLLM doubles for the target's smaller pages
    if device == "cpu":
        options = OPTIONS | {"skip_tokenizer_init": False}
        with harness.load(driver(device), folder, **options) as call:
            llm.without_drafts = call(_with_each_setting)
    with harness.load(driver(device), folder, speculative_config=config, **options) as llm.call:
        yield llm


def test_drafts_are_the_references_as_some_are_accepted(llm):
    answers, proposals = llm.call(recorded, speculation.generate, PROMPTS, 14)
    assert [len(answer.tokens) for answer in answers] == [14, 14, 9]
    assert_agrees(llm.folder, answers, exact=llm.device == "cpu")
    assert_drafts_agree(llm, answers, proposals)
    drafted, accepted = llm.call(speculation.acceptance)
    assert 8 < accepted < drafted


def test_drafts_are_the_references_after_a_prefix_hit_and_a_wrong_cache_would_show(llm):
    (prompt,) = random_prompts([MAX_LEN - 14], seed=2)
    llm.call(offline.in_workers, speculation.restore)
    llm.call(offline.generate, [prompt], 1)
    answers, proposals = llm.call(recorded, offline.generate, [prompt], 10)
    assert answers[0].cached_tokens >= 128
    assert_agrees(llm.folder, answers, exact=llm.device == "cpu")
    assert_drafts_agree(llm, answers, proposals)
    llm.call(offline.in_worker, _spoil_drafts_cache)
    spoiled, proposals = llm.call(recorded, offline.generate, [prompt], 10)
    assert_agrees(llm.folder, spoiled, exact=llm.device == "cpu")
    with pytest.raises(AssertionError):
        assert_drafts_agree(llm, spoiled, proposals)


def test_settings_give_the_text_without_drafts_or_a_step_is_lean(llm):
    if llm.device == "cpu":
        llm.call(offline.in_workers, speculation.inject, llm.without_drafts)
        before = llm.call(speculation.acceptance)[1]
        assert llm.call(_with_each_setting) == llm.without_drafts
        assert llm.call(speculation.acceptance)[1] > before + 8
        return
    llm.call(offline.in_workers, speculation.restore)
    steps, eager_drafts = llm.call(_decode_steps, random_prompts([5, 9, 61], seed=3))
    assert len(steps) >= 3
    assert eager_drafts == 1  # after the prompts
    for step in steps:
        assert step["waits"] == 1
        assert sum(step["launches"].values()) <= MAX_LAUNCHES, step["launches"]
        assert not step["ran_python"]
        assert step["format_conversions"] == 0
    ran, num_layers = llm.call(offline.in_worker, _replay_drafts_alone)
    passes = 1 if llm.method in block_drafts.METHODS else DRAFTS
    assert sum(n for name, n in ran.items() if "attention" in name) == passes * num_layers, ran


@pytest.mark.full
def test_graphs_with_stale_lengths_give_way_to_eager_drafts_through_a_preemption(driver, pair):
    folder, config = pair("eagle3", "qwen3")
    options = OPTIONS | {"num_gpu_blocks_override": 5}
    with harness.load(driver("sim-a2"), folder, speculative_config=config, **options) as call:
        assert call(offline.in_worker, _capture_with_stale_lengths) == [True, False]
        prompts = random_prompts([120, 121, 122], seed=5)
        answers, proposals = call(recorded, speculation.generate, prompts, 12)
        assert call(offline.preemptions)
    assert_agrees(folder, answers, exact=False)
    llm = SimpleNamespace(device="sim-a2", method="eagle3", folder=folder)
    assert_drafts_agree(llm, answers, proposals)


def test_the_memory_profile_has_the_drafts_passes(driver, checkpoint, tmp_path):
    width = 8192
    wide = tiny_config("qwen3", intermediate_size=width, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(wide).half().save_pretrained(tmp_path)
    config = {"model": str(tmp_path), "num_speculative_tokens": 1, "enforce_eager": True}
    options = OPTIONS | {"speculative_config": config, "max_num_batched_tokens": 1024}
    with harness.load(driver("sim-310p"), checkpoint("qwen3"), **options) as call:
        step_bytes, has_graphs = call(offline.in_worker, _profile_and_graphs)
    assert step_bytes >= 1024 * 3 * width * 2  # gate, up and their product
    assert has_graphs == [True, False]


def _profile_and_graphs(worker):
    runner = worker.model_runner
    return runner.largest_step_bytes, [
        bool(runner.graph_runner.graphs),
        bool(runner.drafter.graphs),
    ]


def _capture_with_stale_lengths(worker):
    """Whether the drafter has graphs, before and after a capture in which no update works."""
    from ascend_overlay.devices.npu.ascend_a2.graph_tasks import HostLengths

    drafter = worker.model_runner.drafter
    had_graphs = bool(drafter.graphs)
    with mock.patch.object(HostLengths, "refresh"):
        drafter.capture()
    return [had_graphs, bool(drafter.graphs)]


@torch.inference_mode()
def _replay_drafts_alone(worker):
    """The kernels within the drafter's graph, and its number of attention layers."""
    drafter = worker.model_runner.drafter
    offline.take_counters(worker)
    drafter.graphs.replay(drafter.padding_plan(), None)
    layers = [name for name in drafter.layer_names if "indexer" not in name]
    return offline.take_counters(worker)["replayed"], len(layers)


def _spoil_drafts_cache(worker):
    """Give the draft's cached blocks random values. Its tensors may also hold other groups'."""
    from vllm.v1.core.kv_cache_utils import get_group_id

    scheduler = offline.newest().llm_engine.engine_core.engine_core.scheduler
    cached = [x for x in scheduler.kv_cache_manager.block_pool.blocks if x.block_hash]
    layers = worker.compilation_config.static_forward_context
    generator = torch.Generator().manual_seed(0)
    for group in worker.model_runner.drafter.attention.groups:
        ids = [x.block_id for x in cached if get_group_id(x.block_hash) == group.kv_cache_group_id]
        for cache in (layers[name].kv_cache for name in group.layer_names):
            for blocks in cache:
                values = 4 * torch.randn(len(ids), *blocks.shape[1:], generator=generator)
                cache.block_kernel.write(blocks, ids, values.to(blocks.dtype).to(blocks.device))


def _with_each_setting():
    """(prompt, tokens) of a greedy, a seeded, a penalised and a grammar's request."""
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex="([a-f]{3}[0-9]){9}")
    settings = [
        {"temperature": 0},
        {"temperature": 1, "seed": 7, "top_p": 0.9},
        {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 0.8},
        {"temperature": 0, "structured_outputs": grammar},
    ]
    prompts = random_prompts([7, 8, 9, 10], seed=4)
    outputs = offline.generate_each(prompts, [each | {"max_tokens": 16} for each in settings])
    return [(prompt, list(x.token_ids)) for prompt, x in zip(prompts, outputs, strict=True)]


def _decode_steps(prompts):
    """The counters of each step after the prompts, and how many steps drafted eagerly."""
    drafter = offline.in_worker(lambda worker: worker.model_runner.drafter)
    offline.in_worker(watch, True)
    with mock.patch.object(drafter.draft, "run", wraps=drafter.draft.run) as run:
        offline.generate(prompts, 6)
    return offline.in_worker(stop_watching), run.call_count
