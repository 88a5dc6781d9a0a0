"""Installs vllm-ascend apart from our environments, and lets it run without CANN or a card."""

import ctypes
import hashlib
import os
import shutil
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from ascend_overlay import import_hooks
from ascend_overlay.torch_npu_loading.allocator_keys import retire_shared_keys
from tests.support.processes import ROOT
from tests.support.real_torch_npu import install_apart, made_once

PINS = ROOT / "constraints" / "vllm-ascend.txt"
OPTIONS: dict[str, Any] = {
    "additional_config": {"enable_cpu_binding": False},  # it moves the host's interrupts and pages
    "kernel_config": {"enable_jit_warmup": False},
}
_BUILDS = {"310p": "_310P", "a2": "A2"}


def folder() -> Path:
    """Return the folder for PYTHONPATH, which is filled the first time."""

    def install(target: Path) -> None:
        install_apart(target, "--requirement", PINS)
        package = target / "vllm_ascend"
        shutil.rmtree(package / "_cann_ops_custom")  # its compiled operators need the real CANN
        for library in package.glob("*.so"):
            library.unlink()

    pins = hashlib.sha256(PINS.read_bytes()).hexdigest()[:12]
    return made_once(f"vllm-ascend-{pins}-{sys.implementation.cache_tag}", install)


def load(chip: str) -> None:
    """Import what an engine needs. The overlay is off, and lends only its import hooks."""
    os.chdir(Path.home())  # a temporary one. It writes files there, and where it runs.
    sys.modules["vllm.cumem_allocator"] = None  # as in a vLLM built without CUDA
    if chip == "310p":
        sys.modules["triton"] = None  # as in its images for that chip
    _import_torch_npu()
    if chip == "a2":
        _count_triton_launches()
    _stand_in("vllm_ascend._build_info", __device_type__=_BUILDS[chip])
    _stand_in("acl.rt", memcpy=None)  # for sleep mode
    _stand_in("fla_npu.ops.ascendc", __getattr__=_unused)  # for linear attention

    from vllm import LLM  # noqa: F401
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    current_platform.pre_register_and_update()
    registry._run_in_subprocess = lambda inspect: inspect()  # a new interpreter has no shims
    if chip == "310p":
        _skip_sampler_warm_up()
    else:
        _tell_who_got_a_token()


def starting(warnings: list[str]) -> AbstractContextManager[None]:
    """Do nothing, as vllm-ascend has no start-up trials."""
    return nullcontext()


def _import_torch_npu() -> None:
    """Load it beside a CUDA torch, as the overlay does. Importing torch imports it."""
    home = Path(metadata.distribution("torch").locate_file("torch"))
    import_hooks.before_loading("torch_npu._C", lambda spec: retire_shared_keys(home))
    import_module("torch")


def _stand_in(name: str, **contents: Any) -> None:
    """Register a module with these contents, and its parents if no installed package has them."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __path__=[])
    parent, _, own_name = name.rpartition(".")
    if parent and parent != "vllm_ascend":
        if parent not in sys.modules:
            _stand_in(parent, __getattr__=_unused)
        setattr(sys.modules[parent], own_name, module)


def _unused(name: str) -> None:
    if name.startswith("__"):
        raise AttributeError(name)


def _count_triton_launches() -> None:
    """Make stock Triton pass for triton-ascend. A launch is counted, and does nothing else."""
    import triton
    from triton.runtime import Autotuner, JITFunction, driver

    count = ctypes.CDLL("libascendcl.so").stand_in_launch

    def launch(kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            count(kernel.fn.__name__.encode(), ctypes.c_size_t(0))

    JITFunction.run = launch
    Autotuner.run = lambda tuner, *args, **kwargs: tuner.fn.run(
        *args, **kwargs, **tuner.configs[0].kwargs
    )
    card = {"num_aicore": 20, "multiprocessor_count": 20, "num_vectorcore": 40}
    card["max_shared_mem"] = 192 * 2**10
    target = SimpleNamespace(backend="npu", arch="Ascend910B3", warp_size=0)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_target=lambda: target,
            utils=SimpleNamespace(get_device_properties=lambda index: card),
        )
    )
    in_kernels = dict.fromkeys(("extract_slice", "get_element", "insert_slice"), _unused)
    _stand_in(f"{triton.language.extra.__name__}.cann.extension", **in_kernels)
    _stand_in("torch_npu._inductor")
    import_hooks.after_import(
        "vllm.triton_utils.importing", lambda module: vars(module).update(HAS_TRITON=True)
    )


def _skip_sampler_warm_up() -> None:
    """It indexes by a mask, and only a kernel could count what that selects."""
    import_module("vllm_ascend._310p.worker_310p")
    runner = import_module("vllm_ascend._310p.worker.v2.model_runner").NPUModelRunner310V2
    runner._dummy_sampler_run = lambda *args: None


def _tell_who_got_a_token() -> None:
    """Fill in, after its copy to the host, the tokens and their counts, which Triton would give."""
    import_module("vllm_ascend.worker.worker")
    runner = import_module("vllm_ascend.worker.v2.model_runner").NPUModelRunner
    output = import_module("vllm.v1.worker.gpu.async_utils").AsyncOutput
    sample, start_copies, step = runner.sample, output.__init__, SimpleNamespace()

    def sample_and_note(self: Any, hidden_states: Any, batch: Any, grammar: Any) -> Any:
        lengths = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        step.has_token = lengths >= batch.prefill_len_np
        return sample(self, hidden_states, batch, grammar)

    def copy_and_fill(self: Any, *args: Any, **kwargs: Any) -> None:
        start_copies(self, *args, **kwargs)
        self.num_sampled_tokens_np[:] = step.has_token
        self.sampled_token_ids[:] = 0

    runner.sample, output.__init__ = sample_and_note, copy_and_fill
