import signal
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

from ascend_overlay.errors import OverlayError
from ascend_overlay.installation import (
    has_torch_npu_and_cuda_torch,
    package_folder,
)
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _apply_workaround(extension: ModuleSpec) -> None:
    from ascend_overlay.torch_npu_loading.workaround import apply_workaround

    torch = package_folder("torch")  # torch_npu has imported it by now
    assert torch is not None
    apply_workaround(torch, Path(str(extension.origin)).parent)


def _probe() -> Evidence:
    code = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); import torch_npu"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    aborted = ended.returncode == -signal.SIGABRT
    if ended.returncode and not aborted:
        raise OverlayError("torch_npu does not load here. `ascend-overlay doctor` says why.")
    return Evidence(aborted, f"`import torch_npu` ends its process with {ended.returncode}")


PATCH = Patch(
    id="torch-npu-allocator-keys",
    family=Family.PLATFORM,
    kind=Kind.PRECEDE,
    targets={"torch_npu:_C": _apply_workaround},
    versions=">=0.34.0",
    only_if=has_torch_npu_and_cuda_torch,
    reason=(
        "Beside the CUDA build of torch that vLLM brings, loading torch-npu aborts the process: "
        "both register two allocator settings under the same names."
    ),
    remove_when="torch-npu loads beside a CUDA build of torch, or vLLM no longer brings one.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "torch-npu asks for the CPU build of torch."),
    probe=_probe,
    indispensable=False,
)
