"""Runs a model with no engine process: the worker and the scheduler live in the test's driver.

vLLM's in-process client holds an OverlayWorker and the real Scheduler, and steps them only while a
function of `offline` asks for output. So the same requests always make the same batches. Models
follow one another in one process.
"""

import gc
import os
import weakref
from contextlib import contextmanager

from ascend_overlay.simulator import counters
from tests.support import offline

_earlier_layers = weakref.WeakSet()


@contextmanager
def load(driver, model, **options):
    """Load `model` on one worker, and yield a `call` for the functions of `offline`."""
    with driver.borrow() as call:
        call(_load, str(model), options)
        yield call
        call(_unload)


def _load(model, options):
    import torch

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    torch.set_num_threads(1)  # the other core has a test of its own
    counters.reset()
    offline.start(model, **options)
    layers = offline.in_worker(lambda worker: set(worker.get_model().modules()))
    inherited = sorted(type(layer).__name__ for layer in layers & set(_earlier_layers))
    assert not inherited, f"vLLM caches {inherited} between models. Clear them in `_unload`."
    _earlier_layers.update(layers)


def _unload():
    from vllm.model_executor.layers import activation

    offline.take_newest().llm_engine.engine_core.shutdown()  # which forgets the rotary tables
    for registry in activation._ACTIVATION_REGISTRY, activation._ACTIVATION_AND_MUL_REGISTRY:
        registry._dict.clear()
    gc.collect()
