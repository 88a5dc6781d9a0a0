"""Real engines with a KV connector, which a test steps by hand: no API server and no proxy.

The engine's half uses only vLLM's own interface, so it also runs on a released ascend-overlay.
"""

import itertools
import json
import multiprocessing
import os
import queue
import sys
import threading
import time
from collections import ChainMap
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path

from tests.support import offline
from tests.support.deployment import PULL, Process

_SMALL = {
    "skip_tokenizer_init": True,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 64 * 2**20,
    "enforce_eager": True,
}
_ids = itertools.count()


class Engine(Process):
    """One engine, in a fork of `interpreter`. It starts in the background."""

    def __init__(self, interpreter, model, transfer, env=None, dp_rank=0, **options):
        self._interpreter = interpreter
        self.pid = interpreter(_fork, str(model), transfer, env or {}, dp_rank, options)
        self.finished = {}  # vLLM's RequestOutput, by request id

    def add(self, prompt, max_tokens, params=None, request_id=None, salt=None, lora=None):
        request_id = request_id or f"request-{next(_ids)}"
        self._call(_add, request_id, prompt, max_tokens, params, salt, lora)
        return request_id

    def step(self):
        """Run one step, and return whether the engine has more to do."""
        outputs, is_busy = self._call(_step)
        self.finished |= {output.request_id: output for output in outputs}
        return is_busy

    def generate(self, prompts, max_tokens, salt=None, lora=None):
        ids = [self.add(prompt, max_tokens, salt=salt, lora=lora) for prompt in prompts]
        run_until_idle([self])
        return [offline.answer(self.finished[each]) for each in ids]

    def metric(self, name, **labels):
        return self._call(_metric, f"vllm:{name}", labels)

    def loaded_tokens(self):
        return self.metric("external_prefix_cache_hits")

    def has_pinned_blocks(self):
        return self._call(_has_pinned_blocks)

    def switch_connector(self, name):
        """Go on with the other prefill/decode connector, which saves starting another engine."""
        self._call(_switch_connector, name)

    def in_core(self, method, *args, **kwargs):
        """Call a method of vLLM's EngineCore, such as `sleep` or `collective_rpc`."""
        return self._call(_in_core, method, args, kwargs)

    def close(self):
        self.kill()
        self._interpreter(_forget, self.pid)

    def _call(self, function, *args):
        return self._interpreter(_call_in_fork, self.pid, function, args)


def run_until_idle(engines, between_steps=lambda: None):
    deadline = time.monotonic() + 300
    while sum(engine.step() for engine in engines):
        assert time.monotonic() < deadline, "an engine stays busy"
        between_steps()


def disaggregate(name, prefillers, decoders, prompts, max_tokens):
    """Pass each prompt from a prefiller to a decoder, as the proxy does, and return the answers."""
    routes = {
        f"request-{next(_ids)}": route
        for route in zip(prompts, itertools.cycle(prefillers), itertools.cycle(decoders))
    }
    (_pull if name == PULL else _push)(routes, [*prefillers, *decoders], max_tokens)
    return [offline.answer(decoder.finished[key]) for key, (_, _, decoder) in routes.items()]


def _pull(routes, engines, max_tokens):
    prefilling = dict(routes)
    for key, (prompt, prefiller, _) in routes.items():
        prefiller.add(prompt, 1, {"do_remote_decode": True}, key)

    def hand_over():
        for key, (prompt, prefiller, decoder) in list(prefilling.items()):
            if output := prefiller.finished.get(key):
                decoder.add(prompt, max_tokens, output.kv_transfer_params, key)
                del prefilling[key]

    while prefilling:
        run_until_idle(engines, hand_over)
        hand_over()
    run_until_idle(engines)


def _push(routes, engines, max_tokens):
    with _metaserver() as (url, posts):
        for key, (prompt, _, decoder) in routes.items():
            decoder.add(prompt, max_tokens, {"do_remote_prefill": True, "metaserver": url}, key)

        def start_prefills():
            while not posts.empty():
                params = posts.get()
                prompt, prefiller, _ = routes[params["request_id"]]
                prefiller.add(prompt, 1, params, params["request_id"])

        run_until_idle(engines, start_prefills)


@contextmanager
def _metaserver():
    """Yield its URL and a queue of what decoders post. Like the proxy, it answers afterwards."""
    posts, done = queue.Queue(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            done.wait()
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/metaserver", posts
        finally:
            done.set()
            server.shutdown()


# In the interpreter.

_SHARED_PACKAGES = "torch.", "transformers.", "vllm."
_forks = {}  # each one's executor and the future of its start, by process id


def _fork(model, *arguments):
    from vllm import LLMEngine, ModelRegistry  # noqa: F401

    offline.import_what_workers_need()
    import_module("vllm.renderers.hf")
    (architecture,) = json.loads(Path(model, "config.json").read_text())["architectures"]
    ModelRegistry._try_load_model_cls(architecture)  # imported once, and not in each fork
    fork = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), os.setsid)
    pid = fork.submit(os.getpid).result()
    _forks[pid] = fork, fork.submit(_start, model, *arguments)
    return pid


def _call_in_fork(pid, function, args):
    fork, start = _forks[pid]
    start.result()
    return fork.submit(function, *args).result()


def _forget(pid):
    fork, start = _forks.pop(pid)
    fork.shutdown()
    # Imports are most of a start. Later forks, servers too, inherit those that this one needed.
    for name in [] if start.exception() else start.result():
        if name not in sys.modules and name.startswith(_SHARED_PACKAGES):
            with suppress(ImportError):  # not every module comes from a file
                import_module(name)


# In a fork.

_engine = None


def _start(model, transfer, env, dp_rank, options):
    global _engine
    import torch
    from vllm import EngineArgs, LLMEngine
    from vllm.config import KVTransferConfig
    from vllm.v1.executor import Executor

    os.environ.update(env, VLLM_WORKER_MULTIPROC_METHOD="fork")
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")  # compiling vLLM's sampler takes seconds
    arguments = EngineArgs(
        model, kv_transfer_config=KVTransferConfig(**transfer), **_SMALL | options
    )
    config = arguments.create_engine_config()
    # vLLM runs a dense model's data-parallel ranks as separate engines that differ only in this.
    config.parallel_config.data_parallel_index = dp_rank
    _engine = LLMEngine(config, Executor.get_class(config), True)
    return list(sys.modules)


def _add(request_id, tokens, max_tokens, params, salt, lora):
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sampling = SamplingParams(
        max_tokens=max_tokens,
        temperature=0,
        ignore_eos=True,
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        extra_args=params and {"kv_transfer_params": params},
    )
    prompt = tokens if isinstance(tokens, dict) else {"prompt_token_ids": tokens}
    prompt = prompt | ({"cache_salt": salt} if salt else {})
    _engine.add_request(request_id, prompt, sampling, lora_request=offline.lora_request(lora))


def _step():
    core = _engine.engine_core.engine_core
    outputs = _engine.step()
    is_busy = core.scheduler.has_requests() or bool(core.batch_queue)
    assert is_busy or core.scheduler.kv_cache_manager.usage == 0, "blocks have leaked"
    return [output for output in outputs if output.finished], is_busy


def _in_core(method, args, kwargs):
    return getattr(_engine.engine_core.engine_core, method)(*args, **kwargs)


def _has_pinned_blocks():
    return _engine.engine_core.engine_core.scheduler.connector.has_pending_push_work()


def _switch_connector(name):
    core = _engine.engine_core.engine_core
    connector = core.scheduler.connector
    if connector._vllm_config.kv_transfer_config.kv_connector != name:
        _close_as(connector, name)
        core.collective_rpc(_switch_in_worker, args=(name,))
        workers = core.model_executor.get_kv_connector_handshake_metadata()
        connector.set_xfer_handshake_metadata_pp_aware(dict(ChainMap(*workers)))


def _switch_in_worker(_, name):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    connector = get_kv_transfer_group()
    context = connector.worker.context
    _close_as(connector, name)
    connector.start_worker(context)


def _close_as(connector, name):
    """Close `connector` and change its class in place, as vLLM keeps references to it."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    connector.shutdown()
    connector._vllm_config.kv_transfer_config.kv_connector = name
    connector.__class__ = KVConnectorFactory.get_connector_class_by_name(name)


def _metric(name, labels):
    found = [
        metric.value
        for metric in _engine.get_metrics()
        if metric.name == name and labels.items() <= metric.labels.items()
    ]
    assert found, name
    return sum(found)
