"""What each decode step asks of the simulated card."""

from tests.support import offline
from tests.support.models import random_prompts

SAMPLING = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.8},
    "top-k": {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
    "top-p and logprobs": {"temperature": 0.8, "top_p": 0.9, "logprobs": 5},
}


def decode_steps(call, batch, **sampling):
    """The counters of each step that decodes `batch` requests, with `by_layer` of its launches."""
    call(offline.in_worker, _watch)
    # On a busy host, the first request may end before the last has arrived.
    for length in 8 + batch // 2, 60, 200:
        options = {"temperature": 0, "max_tokens": length} | sampling
        call(offline.generate_each, random_prompts([3] * batch, seed=batch), [options] * batch)
        watched = call(offline.in_worker, _take)
        if steps := [step for tokens, step in watched if tokens == [1] * batch]:
            return steps
    raise AssertionError(f"no step decoded {batch} requests")


def _watch(worker):
    from ascend_overlay.simulator import counters

    if hasattr(worker, "watched"):
        return
    worker.watched, runner, now = [], worker.model_runner, {}
    execute, sample = runner.execute_model, runner.sample_tokens

    def execute_model(scheduled, *args, **kwargs):
        counters.reset()
        now.update(tokens=list(scheduled.num_scheduled_tokens.values()), by_layer=[])
        return execute(scheduled, *args, **kwargs)

    def sample_tokens(grammar):
        output = sample(grammar)
        if hasattr(output, "get_output"):  # so that the step's wait is counted with it
            output = output.get_output()
        worker.watched.append((now["tokens"], counters.snapshot() | {"by_layer": now["by_layer"]}))
        return output

    def before_layer(*_):
        now["by_layer"].append(-counters.TALLY.launches.total())

    def after_layer(*_):
        now["by_layer"][-1] += counters.TALLY.launches.total()

    runner.execute_model, runner.sample_tokens = execute_model, sample_tokens
    for layer in worker.get_model().modules():
        if type(layer).__name__.endswith("DecoderLayer"):
            layer.register_forward_pre_hook(before_layer)
            layer.register_forward_hook(after_layer)


def _take(worker):
    steps = worker.watched[:]
    worker.watched.clear()
    return steps
