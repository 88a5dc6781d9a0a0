"""Finds the torch and torch-npu that this process would load, without importing either."""

import sys
from importlib.util import find_spec
from pathlib import Path


def package_folder(name: str) -> Path | None:
    """Return a package's folder, or None if it is absent, a bare folder or has no files."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        spec = find_spec(name)
        file = spec.origin if spec and spec.has_location else None
    return Path(file).parent if file else None


def has_torch_npu() -> bool:
    return package_folder("torch_npu") is not None


def has_torch_npu_and_cuda_torch() -> bool:
    torch = package_folder("torch")
    return has_torch_npu() and torch is not None and (torch / "lib" / "libc10_cuda.so").exists()
