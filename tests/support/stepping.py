"""Steps an engine by hand, so that a test chooses when requests come and go."""

import itertools
from collections import Counter
from typing import NamedTuple
from unittest import mock

from ascend_overlay.simulator import counters
from tests.support import offline

_ids = itertools.count()


class Planned(NamedTuple):
    prompt: list
    options: dict  # of SamplingParams
    arrives: int = 0  # before this step
    aborted_after: int | None = None  # tokens
    lora: dict | None = None  # the fields of a LoRARequest


def serve(planned, between_steps=lambda: None):
    """Return vLLM's last output of each request. In the harness, no step is left in flight."""
    from vllm import SamplingParams

    engine = offline.newest().llm_engine
    core = getattr(engine.engine_core, "engine_core", None)  # unless it has a process of its own
    by_id, latest = {f"stepped-{next(_ids)}": each for each in planned}, {}

    def is_busy():
        if core is None:
            return engine.has_unfinished_requests()
        return core.scheduler.has_requests() or core.batch_queue

    step = 0
    while is_busy() or any(each.arrives >= step for each in planned):
        for name, each in by_id.items():
            if each.arrives == step:
                options = {"temperature": 0, "ignore_eos": True, "detokenize": False} | each.options
                prompt = each.prompt
                inputs = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
                lora = offline.lora_request(each.lora)
                engine.add_request(name, inputs, SamplingParams(**options), lora_request=lora)
        for output in engine.step() if is_busy() else ():
            latest[output.request_id] = output
            limit = by_id[output.request_id].aborted_after
            if limit is not None and len(output.outputs[0].token_ids) >= limit:
                engine.abort_request([output.request_id])
        between_steps()
        step += 1
    assert core is None or core.scheduler.kv_cache_manager.usage == 0, "blocks have leaked"
    return [latest[name] for name in by_id]


def counts_by_step(planned, snapshot=counters.snapshot, reset=counters.reset):
    """Serve in the harness. Return the counts of each step's launch, and of each output's wait.

    A launch has its requests' `tokens`, and a wait the number of steps launched `ahead` of it.
    """
    from ascend_overlay.runner.step_output import StepOutput

    runner = offline.in_worker(lambda worker: worker.model_runner)
    execute, sample, get_output = runner.execute_model, runner.sample_tokens, StepOutput.get_output
    launches, outputs = [], []

    def counted(function, *args):
        reset()
        return function(*args), snapshot()

    def execute_model(scheduled, *args):
        output, counts = counted(execute, scheduled, *args)
        if tokens := list(scheduled.num_scheduled_tokens.values()):
            launches.append(counts | {"tokens": tokens})
        return output

    def sample_tokens(grammar):
        output, counts = counted(sample, grammar)
        for name, count in counts.items():
            if isinstance(count, dict):
                launches[-1][name] = Counter(launches[-1][name]) + Counter(count)
            elif isinstance(count, int) and launches[-1][name] is not None:
                launches[-1][name] += count
        return output

    def counted_output(pending):
        output, counts = counted(get_output, pending)
        outputs.append(counts | {"ahead": len(launches) - len(outputs) - 1})
        return output

    with (
        mock.patch.multiple(runner, execute_model=execute_model, sample_tokens=sample_tokens),
        mock.patch.object(StepOutput, "get_output", counted_output),
    ):
        serve(planned)
    return launches, outputs
