"""Installs the simulator as the module `torch_npu`. This cannot be undone."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from types import ModuleType

from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import CHIPS
from ascend_overlay.simulator.settings import describe_choices, read_settings

_installed: str | None = None


def install(chip: str, environ: Mapping[str, str]) -> None:
    """Install the simulator, or raise ValueError for a bad chip or setting and change nothing."""
    global _installed
    if chip not in CHIPS:
        raise ValueError(f"There is no simulated chip {chip!r}. {describe_choices(chip, CHIPS)}")
    if _installed == chip:
        return
    if "torch_npu" in sys.modules:
        raise RuntimeError(
            f"Cannot simulate a {chip}: this process has already loaded a torch_npu. If importing "
            "torch loaded it, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    CARD.configure(CHIPS[chip], read_settings(environ))
    # Before torch is imported, which would load a real torch-npu through its entry point.
    sys.modules["torch_npu"] = torch_npu = _empty_module()
    try:
        _register_device(torch_npu)
    except BaseException:
        del sys.modules["torch_npu"]
        raise
    _installed = chip


def _empty_module() -> ModuleType:
    spec = importlib.machinery.ModuleSpec("torch_npu", None, origin="simulator", is_package=True)
    module = importlib.util.module_from_spec(spec)
    vars(module)["_autoload"] = lambda: None
    return module


def _register_device(torch_npu: ModuleType) -> None:
    """Register the device `npu` with torch, and fill the module `torch_npu`."""
    import torch
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    # The modules below name the device as they are imported.
    torch.utils.rename_privateuse1_backend("npu")
    from ascend_overlay.simulator import hccl, npu, operators, profiler, torch_gaps
    from ascend_overlay.simulator.aten import registry

    _setup_privateuseone_for_python_backend("npu", backend_module=npu)
    registry.register()
    torch_gaps.fill()
    hccl.register()
    version = torch.__version__.partition("+")[0]
    vars(torch_npu).update(operators.exported(), npu=npu, __version__=f"{version}+simulated")
    sys.modules["torch_npu.npu"] = npu
    sys.modules["torch_npu.profiler"] = vars(torch_npu)["profiler"] = profiler
