"""Which graphs a worker captures, and what its trial makes of a faulty card."""

import dataclasses
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ascend_overlay.simulator.chips import GRAPH_UPDATES
from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import running
from tests.support import harness, offline
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error

OPTIONS = {
    "kv_cache_memory_bytes": 2**25,
    "worker_cls": "tests.support.logging_worker.LoggingWorker",
    "cudagraph_capture_sizes": [1, 4],
}
PROMPTS = random_prompts([126, 38, 3], seed=0)


@pytest.fixture(scope="module")
def llm(driver, checkpoint):
    """Its layers with and without a window share one cache group."""
    options = {"dtype": "float16", "max_model_len": 4096, "disable_hybrid_kv_cache_manager": True}
    model, call = checkpoint("ministral"), driver("sim-a2")
    with running(call, "sim-a2", "ministral", model, harness.load, **OPTIONS, **options) as engine:
        yield engine


def _capture_again(worker, *faults):
    """Return the sizes that are captured on a card with these faults, and the warnings."""
    runner = worker.model_runner
    sound, worker.warnings[:] = runner.graph_runner, []
    with ExitStack() as stack:
        for fault in faults:
            stack.enter_context(fault(runner))
        runner.capture_decode_steps()
    sizes, runner.graph_runner = list(runner.graph_runner.sizes), sound
    return sizes, worker.warnings


def _capture_with(llm, *faults):
    llm.call(_forget_prefixes)  # the trial overwrites blocks
    return llm.call(offline.in_worker, _capture_again, *faults)


def _forget_prefixes():
    offline.newest().reset_prefix_cache()


def _settings(**fields):
    from ascend_overlay.simulator.card import CARD

    return mock.patch.object(CARD, "settings", dataclasses.replace(CARD.settings, **fields))


def _updates_do_nothing(runner):
    return _settings(wrong_ops={GRAPH_UPDATES})


def _updates_are_missing(runner):
    return _settings(missing_ops={GRAPH_UPDATES})


def _any_error_is_tolerated(runner):
    return mock.patch.dict("ascend_overlay.devices.op.TOLERANCE", {runner.dtype: 100})


@contextmanager
def _graphs_lose_the_mark(runner):
    detector = runner.model.overflow_detector
    marking = detector.forward

    def forward(run):
        return run() if torch.npu.is_current_stream_capturing() else marking(run)

    with mock.patch.object(detector, "forward", forward):
        yield


def _a_backend_offers_none(runner):
    builder = runner.attn_groups[0][0].get_metadata_builder(0)
    return mock.patch.object(builder, "graph_support", return_value="odd layers")


def _the_largest_step_leaves_no_margin(runner):
    memory = runner.compute_device.memory()
    return mock.patch.object(runner, "largest_step_bytes", memory.free - memory.total // 100)


def _long_contexts_get_no_update(runner):
    from ascend_overlay.devices.npu.ascend_a2.graph_tasks import PagedAttention

    refresh = PagedAttention.refresh

    def refresh_if_short(self):
        if self._context_lens.max() < 2048:
            refresh(self)

    return mock.patch.object(PagedAttention, "refresh", refresh_if_short)


def _there_is_room_for(num_tokens, runner):
    run, total = runner.model.run, runner.compute_device.memory().total

    def hungry(**inputs):
        if len(inputs["positions"]) > num_tokens:
            torch.empty(total, dtype=torch.uint8, device="npu")
        return run(**inputs)

    return mock.patch.object(runner.model, "run", hungry)


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ([_updates_do_nothing], "a replay differs from the eager step"),
        ([_updates_do_nothing, _any_error_is_tolerated], "lengths has no effect"),
        ([_updates_are_missing], "cannot update a graph"),
        ([_graphs_lose_the_mark], "does not mark an overflow"),
        ([_a_backend_offers_none], "no graph takes odd layers"),
        ([_long_contexts_get_no_update], "a replay differs from the eager step"),
        ([_the_largest_step_leaves_no_margin], "no room for the largest step, which needs"),
    ],
)
def test_a_model_without_graphs_warns_and_says_why(llm, faults, reason):
    sizes, (warning,) = _capture_with(llm, *faults)
    assert sizes == []
    assert warning.startswith("Decode steps run eagerly")
    assert reason in warning


def test_with_little_room_the_largest_size_is_halved(llm):
    sizes, (warning,) = _capture_with(llm, partial(_there_is_room_for, 2))
    assert sizes == [1, 2]
    assert warning.startswith("Batches above 2 have no graphs")


def _count_nonzero_in_cache(worker):
    caches = worker.model_runner.kv_caches
    return sum(int((blocks.cpu() != 0).sum()) for cache in caches for blocks in cache)


@torch.inference_mode()
def _zero_cache(worker):
    for cache in worker.model_runner.kv_caches:
        for blocks in cache:
            blocks.zero_()


def test_a_sound_card_passes_and_the_trial_leaves_the_cache_empty(llm):
    llm.call(offline.in_worker, _zero_cache)
    assert _capture_with(llm) == ([1, 4], [])
    assert llm.call(offline.in_worker, _count_nonzero_in_cache) == 0


def test_one_upload_holds_only_the_blocks_in_use(llm):
    llm.check(PROMPTS, 5)
    for step in assert_replays_like_eager_steps(llm, PROMPTS, 5):
        assert step["graph_updates"] == 3
        assert step["copies_to_device"] <= 2  # one is the sampler's
        assert step["bytes_to_device"] < 4 * 4 * 4096 // 128  # one whole table, for four tokens


def _scale_a_replayed_row(worker):
    """Scale one request's logits, which leaves its greedy tokens as they were."""
    graphs = worker.model_runner.graph_runner.graphs

    def spoilt(graph):
        def replay():
            graph.replay()
            graph.result[0] *= 1.05

        return graph._replace(replay=replay)

    worker.fault = mock.patch.dict(graphs, {key: spoilt(x) for key, x in graphs.items()})
    worker.fault.start()


def test_the_comparison_with_eager_steps_sees_one_wrong_row(llm):
    llm.call(offline.in_worker, _scale_a_replayed_row)
    try:
        with pytest.raises(AssertionError, match="the logprobs differ"):
            assert_replays_like_eager_steps(llm, PROMPTS, 5)
    finally:
        llm.call(offline.in_worker, _end_fault)


def _freeze_lengths(worker):
    from ascend_overlay.devices.npu.ascend_a2.graph_tasks import PagedAttention

    worker.fault = mock.patch.object(PagedAttention, "refresh")
    worker.fault.start()


def _end_fault(worker):
    worker.fault.stop()


def test_a_skipped_update_gives_wrong_numbers(llm):
    llm.check(random_prompts([2, 2], seed=1), 3)
    llm.call(offline.in_worker, _freeze_lengths)
    try:
        with pytest.raises(AssertionError):
            llm.check(random_prompts([20, 30], seed=1), 5)
    finally:
        llm.call(offline.in_worker, _end_fault)
        llm.call(_forget_prefixes)


def test_an_int8_cache_is_replayed(driver, export):
    folder, prompts = export("llama-c8"), random_prompts([126, 3, 254], seed=2)
    with running(driver("sim-a2"), "sim-a2", "", folder, harness.load, **OPTIONS) as llm:
        for step in assert_replays_like_eager_steps(llm, prompts, 6):
            assert step["replayed"]["npu_fused_infer_attention_score"] == 2
        answers = llm.call(offline.generate, prompts, 12)
    assert end_to_end_error(folder, answers, True) < MEAN_LOGPROB_ERROR


@pytest.mark.full
def test_with_no_operator_for_windows_short_contexts_are_still_replayed(driver, checkpoint):
    call = driver("sim-310p", ASCEND_OVERLAY_SIM_WRONG_OPS="_npu_paged_attention_splitfuse")
    with running(call, "sim-310p", "", checkpoint("mistral"), harness.load, **OPTIONS) as llm:
        assert_replays_like_eager_steps(llm, random_prompts([3, 30], seed=0), 5)
        llm.check(random_prompts([3, 36], seed=1), 12)


@pytest.mark.parametrize(
    ("max_num_seqs", "asked", "most", "expected"),
    [
        (5, None, None, [1, 2, 4, 5]),
        (100, None, None, [1, 2, 4, 8, 16, 32, 48, 64, 96, 100]),
        (1024, None, None, [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256]),
        (1024, [3, 512], None, [3, 512]),
        (256, None, 2, [16, 256]),
        (64, None, 2, [8, 64]),
    ],
)
def test_the_sizes(max_num_seqs, asked, most, expected):
    assert _sizes(max_num_seqs, asked, most) == expected


def test_no_list_of_sizes_exhausts_a_cards_streams():
    sizes = _sizes(2000, range(1, 2001), None)
    assert len(sizes) <= 64
    assert sizes[-1] == 2000


def test_under_a_lower_limit_both_of_two_sizes_are_chosen_again():
    assert _sizes(256, None, 2, limit=128) == [16, 128]
    assert _sizes(256, None, 2, limit=64) == [8, 64]


def _sizes(max_num_seqs, asked, most, limit=None):
    from ascend_overlay.runner.graphs.capture import capture_sizes

    config = SimpleNamespace(
        model_config=SimpleNamespace(enforce_eager=False),
        num_speculative_tokens=0,
        scheduler_config=SimpleNamespace(max_num_seqs=max_num_seqs, max_num_batched_tokens=2048),
        compilation_config=SimpleNamespace(
            cudagraph_capture_sizes=asked, max_cudagraph_capture_size=None
        ),
    )
    return capture_sizes(config, SimpleNamespace(replays_graphs=True, name="card"), most, limit)
