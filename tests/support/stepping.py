"""Steps the harness's engine by hand, so that a test chooses when requests come and go."""

import itertools
from typing import NamedTuple

from tests.support import offline

_ids = itertools.count()


class Planned(NamedTuple):
    prompt: list
    options: dict  # of SamplingParams
    arrives: int = 0  # before this step
    aborted_after: int | None = None  # tokens


def serve(planned):
    """Return vLLM's last output of each request, or None, once no step is in flight."""
    from vllm import SamplingParams

    engine = offline.newest().llm_engine
    core = engine.engine_core.engine_core
    by_id, latest = {f"stepped-{next(_ids)}": each for each in planned}, {}
    last_arrival = max(each.arrives for each in planned)
    for step in itertools.count():
        for name, each in by_id.items():
            if each.arrives == step:
                options = {"temperature": 0, "ignore_eos": True, "detokenize": False} | each.options
                prompt = each.prompt
                inputs = prompt if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
                engine.add_request(name, inputs, SamplingParams(**options))
        for output in engine.step():
            latest[output.request_id] = output
            if len(output.outputs[0].token_ids) == by_id[output.request_id].aborted_after:
                engine.abort_request([output.request_id])
        if step >= last_arrival and not (core.scheduler.has_requests() or core.batch_queue):
            break
    assert core.scheduler.kv_cache_manager.usage == 0, "blocks have leaked"
    return [latest.get(name) for name in by_id]
