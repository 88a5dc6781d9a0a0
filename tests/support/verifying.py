"""Runs `verify`'s two tasks in forks that have vLLM imported, and makes the card's go wrong."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from ascend_overlay.checks.child import ChildFailed, FailureKind, describe

HAS_OWN_QWEN2_MOE = version("vllm").startswith("0.34.")  # later ones wrap that of transformers


def in_driver(card, host, fault, timeout, task, arguments):
    """Takes the place of `in_child`, which would import vLLM twice for each run."""
    call, own = (card, fault) if task == "on_card" else (host, None)
    messages, problem = json.loads(call(_in_a_fork, task, arguments, own))
    yield from messages
    if problem:
        raise ChildFailed(FailureKind.RAISED, problem)


def _in_a_fork(*arguments):
    import ascend_overlay.verify.engines  # noqa: F401
    from ascend_overlay.plan.parsing import serve_parser

    serve_parser()  # once, and not in each fork
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run, *arguments).result()


def _run(task, arguments, fault):
    from ascend_overlay.verify import engines

    multiprocessing.set_start_method("fork", force=True)
    if fault:
        fault()
    messages, problem = [], None
    try:
        messages.extend(getattr(engines, task)(*arguments))
    except Exception as error:
        problem = describe(error)
    return json.dumps([messages, problem], allow_nan=False)


def wrong_sigmoid():
    """No trial calls it, and the gate of Qwen's shared expert does."""
    import torch

    # Not both: the Transformers backend traces the functional one, and would build another model.
    owner = torch.nn.functional if HAS_OWN_QWEN2_MOE else torch
    owner.sigmoid = lambda x: (x / 2).sigmoid()


def _after_trials(change):
    from ascend_overlay.verify.worker import Pass, VerifyingWorker

    begin = VerifyingWorker.begin_pass

    def begin_pass(worker, kind, *others):
        if kind == Pass.SERVED:
            change(worker)
        begin(worker, kind, *others)

    VerifyingWorker.begin_pass = begin_pass


def _break_operator(name, worker):
    from ascend_overlay.simulator.card import CARD

    CARD.settings = replace(CARD.settings, wrong_ops=frozenset([name]))


def wrong_after_trials(name):
    """A simulated operator that passes its trial, and is wrong from then on."""
    return partial(_after_trials, partial(_break_operator, name))


def _scale_last_token(name, factor, rank, worker):
    def scale(module, args, output):
        (output[0] if isinstance(output, tuple) else output)[..., -1:, :].mul_(factor)

    if worker.rank == rank:
        worker.get_model().get_submodule(name).register_forward_hook(scale)


def wrong_last_token(name, factor, rank=0):
    """A module that gets one token of each step wrong, on one worker."""
    return partial(_after_trials, partial(_scale_last_token, name, factor, rank))


def decode_plain_streams():
    """Lets the simulated 310P read a W8A8SC fixture whose streams are the weights as they are."""
    from ascend_overlay.devices.native.quantized import static
    from ascend_overlay.devices.npu.ascend_310p.device import Ascend310P

    def compressed_linear(device, matrix, index):
        plain = matrix._replace(weight=matrix.weight.view(len(matrix.scale), -1))
        return partial(static, matrix=plain.to(device.torch_device))

    Ascend310P.compressed_linear = compressed_linear
