"""What a card's replayed steps must give and may cost, whatever the model."""

from contextlib import ExitStack
from unittest import mock

from tests.support import offline

MAX_LAUNCHES = 25
# On the tiny models, rounding gave at most 0.031, and one row that was 5% too large gave 0.14.
MAX_LOGPROB_GAP = 0.05
_UPDATED = "_npu_paged_attention", "npu_fused_infer_attention_score"


def assert_replays_like_eager_steps(llm, prompts, max_tokens, more_launches=0, **options):
    """Serve the prompts both ways. Each step of decodes alone must be replayed, and lean."""
    replayed, steps = _serve(llm.call, prompts, max_tokens, options, replaying=True)
    eager, _ = _serve(llm.call, prompts, max_tokens, options, replaying=False)
    assert_same_answers(replayed, eager)
    assert len(steps) >= max_tokens - 2
    for step in steps:
        assert not step["ran_python"]
        assert sum(step["launches"].values()) <= MAX_LAUNCHES + more_launches, step["launches"]
        assert step["waits"] <= 1
        tasks = sum(n for name, n in step["replayed"].items() if name.startswith(_UPDATED))
        assert step["graph_updates"] == tasks * (llm.device == "sim-a2")
    return steps


def assert_same_answers(replayed, eager):
    """Check that the logprobs agree, and that at most one pair of answers differs, at a tie."""
    gaps = [gap for pair in zip(replayed, eager, strict=True) for gap in _logprob_gaps(*pair)]
    assert all(gap <= MAX_LOGPROB_GAP for gap in gaps), f"the logprobs differ by {gaps}"
    assert sum(x.tokens != y.tokens for x, y in zip(replayed, eager, strict=True)) <= 1


def _logprob_gaps(ours, theirs):
    """Yield a gap for each token, up to and including the first that differs."""
    for token, other, score, other_score in zip(
        ours.tokens, theirs.tokens, ours.logprobs, theirs.logprobs, strict=True
    ):
        yield abs(score - other_score)
        if token != other:  # padding changes the rounding, which may decide a tie
            return


def _serve(call, prompts, max_tokens, options, replaying):
    call(_forget_prefixes)
    call(offline.in_worker, watch, replaying)
    try:
        answers = call(offline.generate, prompts, max_tokens, **options)
    finally:
        steps = call(offline.in_worker, stop_watching)
    return answers, steps


def _forget_prefixes():
    offline.newest().reset_prefix_cache()


def watch(worker, replaying):
    """Keep the counters of each step in which no request is still in its prompt."""
    from ascend_overlay.simulator import counters

    runner, worker.decodes, worker.patches = worker.model_runner, [], ExitStack()
    execute, sample, run = runner.execute_model, runner.sample_tokens, runner.model.run
    ran_python = []

    def execute_model(*args, **kwargs):
        counters.reset()
        ran_python.clear()
        return execute(*args, **kwargs)

    def run_model(**inputs):
        ran_python.append(True)
        return run(**inputs)

    def sample_tokens(grammar):
        is_decode = not runner.execute_model_state.input_batch.is_prefilling_np.any()
        output = sample(grammar)
        if hasattr(output, "get_output"):  # so that the step's wait is counted with it
            output = output.get_output()
        if is_decode:
            worker.decodes.append(counters.snapshot() | {"ran_python": bool(ran_python)})
        return output

    changes = {"execute_model": execute_model, "sample_tokens": sample_tokens}
    changes |= {} if replaying else {"graph_runner": None}
    worker.patches.enter_context(mock.patch.multiple(runner, **changes))
    worker.patches.enter_context(mock.patch.object(runner.model, "run", run_model))


def stop_watching(worker):
    worker.patches.close()
    return worker.decodes
