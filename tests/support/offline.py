"""Drives the offline LLM class. Everything here runs in a child that has the overlay on."""

import gc
import multiprocessing
import os
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial, partialmethod
from typing import NamedTuple

CAPTURE_SIZES = [2, 8]  # few, as each is slow to capture on the simulator
REAL_FREEZING = gc.freeze, gc.unfreeze  # which a driver replaces
_engines = []  # the newest is in use


class Answer(NamedTuple):
    prompt: list
    tokens: list
    logprobs: list
    prompt_logprobs: list
    cached_tokens: int
    finish_reason: str


@contextmanager
def engine(call, model, **options):
    """The one function here for the parent, with the `call` of `processes.child`."""
    call(start, str(model), **options)
    try:
        yield call
    finally:
        assert call(stop) == [0]


def start(model, **options):
    from vllm import LLM

    import_what_workers_need()
    # A spawned child spawns by default. Forking, as a user's script does, saves the imports.
    multiprocessing.set_start_method("fork", force=True)
    defaults = {"skip_tokenizer_init": True, "disable_log_stats": False, "max_num_seqs": 16}
    defaults["cudagraph_capture_sizes"] = CAPTURE_SIZES
    _engines.append(LLM(model, **defaults | options))


@cache
def import_what_workers_need():
    """Once here, not again in each process that is forked. `vllm serve` tests the cold start."""
    import torch
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.model_executor.models import registry

    import ascend_overlay.runner.worker  # noqa: F401
    from ascend_overlay.activation import active_overlay

    active_overlay().patcher.apply_all()
    # To keep CUDA out of a process that forks, vLLM would inspect each architecture in a new
    # interpreter, and spawn its workers. No test uses CUDA.
    registry._run_in_subprocess = lambda inspect: inspect()
    torch.cuda._is_in_bad_fork = lambda: False
    # Else each fork's collections go through all that was imported, and copy its pages. What
    # comes later stays in the collector's sight, so that a model can be freed.
    gc.freeze()
    os.register_at_fork(after_in_child=gc.freeze)
    gc.freeze = gc.unfreeze = lambda: None
    # A worker would spin for a second after each step, on a core that another process needs.
    condition = shm_broadcast.SpinCondition
    condition.__init__ = partialmethod(condition.__init__, busy_loop_s=0)
    # Without that spin it can miss the notice of a message, and would look again only after 5 s.
    shm_broadcast.SHM_READER_RECHECK_INTERVAL_MS = 50
    torch.compiler.set_stance("force_eager")  # compiling vLLM's sampler takes seconds


def stop():
    """The exit codes of the engine's processes."""
    time.sleep(0.3)  # vLLM's engine sleeps through a SIGTERM that comes just as it goes idle
    processes = _engines[-1].llm_engine.engine_core.resources.engine_manager.processes
    _engines[-1].llm_engine.engine_core.shutdown(timeout=120)  # by default it is killed after 5 s
    _engines.pop()
    gc.collect()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def newest():
    return _engines[-1]


def take_newest():
    return _engines.pop()


def restore(llm):
    _engines.append(llm)


def lora_request(fields):
    from vllm.lora.request import LoRARequest

    return fields and LoRARequest(**fields)


def generate(prompts, max_tokens, loras=None, **options):
    from vllm import SamplingParams

    defaults = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    params = SamplingParams(max_tokens=max_tokens, **defaults | options)
    inputs = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
    loras = loras and list(map(lora_request, loras))
    outputs = _engines[-1].generate(inputs, params, lora_request=loras, use_tqdm=False)
    return [answer(output) for output in outputs]


def pool(prompts, task, loras=None):
    """Each prompt's values, and its cached tokens."""
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    loras = loras and list(map(lora_request, loras))
    outputs = _engines[-1].encode(inputs, pooling_task=task, lora_request=loras, use_tqdm=False)
    return [o.outputs.data.tolist() for o in outputs], [o.num_cached_tokens for o in outputs]


def generate_whole(prompt, **options):
    """vLLM's own RequestOutput."""
    from vllm import SamplingParams

    return _engines[-1].generate(prompt, SamplingParams(**options), use_tqdm=False)[0]


def generate_each(prompts, options):
    """vLLM's own completions, with its own options for each prompt."""
    from vllm import SamplingParams

    params = [SamplingParams(**{"detokenize": False, "ignore_eos": True} | o) for o in options]
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    return [output.outputs[0] for output in _engines[-1].generate(inputs, params, use_tqdm=False)]


def answer(output):
    (completion,) = output.outputs
    prompt, tokens = output.prompt_token_ids, list(completion.token_ids)
    return Answer(
        prompt,
        tokens,
        _chosen(tokens, completion.logprobs or []),
        _chosen((prompt or [])[1:], (output.prompt_logprobs or [])[1:]),
        output.num_cached_tokens,
        completion.finish_reason,
    )


def _chosen(tokens, logprobs):
    return [top[token].logprob for token, top in zip(tokens, logprobs, strict=False)]


def preemptions():
    return next(m.value for m in _engines[-1].get_metrics() if m.name == "vllm:num_preemptions")


def in_workers(function, *args):
    return _engines[-1].collective_rpc(partial(_call_with, function, args))


def in_worker(function, *args):
    (result,) = in_workers(function, *args)
    return result


def _call_with(function, args, worker):
    return function(worker, *args)


def take_counters(worker):
    """With `kernels`: all that ran, launched alone or within a graph."""
    from ascend_overlay.simulator import counters
    from ascend_overlay.simulator.chips import GRAPHS

    taken = counters.snapshot()
    counters.reset()
    kernels = Counter(taken["launches"]) + Counter(taken["replayed"])
    return taken | {"kernels": {name: n for name, n in kernels.items() if name != GRAPHS}}


def cache_facts(worker):
    caches = [tensor for pair in worker.model_runner.kv_caches for tensor in pair]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in caches}
    return {
        "block_size": worker.cache_config.block_size,
        "shapes": sorted({tuple(tensor.shape) for tensor in caches}),
        "allocations": len(storages),
        "bytes": sum(storages.values()),
        "planned_bytes": worker.model_runner.kv_cache_config.kv_cache_tensors[0].size,
    }


def model_class(worker):
    return type(worker.get_model()).__name__
