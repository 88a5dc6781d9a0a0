"""Run at a child's start-up: a short selftest with no vLLM, and faulty kernels on the host."""

import os
import signal
import sys

from ascend_overlay import import_hooks


def install(shapes, faults):
    sys.modules["vllm"] = None  # so that importing it fails

    def alter(selftest):
        wanted = selftest._wanted_models
        selftest._wanted_models = lambda dtype: wanted(dtype)[:shapes]
        if faults:
            _give_the_host(selftest, faults)

    import_hooks.after_import("ascend_overlay.devices.verification.selftest", alter)


def _give_the_host(selftest, faults):
    """One role is left, with a candidate for each fault ahead of the sound one."""
    import torch

    from ascend_overlay.devices.cpu.device import Cpu
    from ascend_overlay.devices.op import Candidate, Op
    from ascend_overlay.devices.ops.activation import SWIGLU
    from ascend_overlay.devices.ops.activation import native_swiglu as swiglu

    def poisons(x):
        Cpu.synchronize = raises
        raises(x)

    def raises(x):
        raise OSError(f"no {os.path.expanduser('~')}/Ascend/libatb.so on {os.uname().nodename}")

    def hangs(x):
        print(os.getpid(), file=open(os.environ["HUNG"], "w"), flush=True)  # noqa: SIM115
        signal.pause()

    kernels = {
        "aborts": lambda x: os.abort(),
        "hangs": hangs,
        "poisons": poisons,
        "raises": raises,
        "nan": lambda x: swiglu(x) * torch.nan,
        "undocumented": lambda x: -swiglu(x),
        "sound": swiglu,
    }
    chosen = [Candidate(name, kernels[name], name != "undocumented") for name in (*faults, "sound")]
    Cpu.dtypes = (torch.float32,)
    selftest.all_ops = lambda: [SWIGLU]
    Op.candidates = lambda self, resolver, shape: chosen
