"""Checks that `@kernel` alone adds an operator to the simulator."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_overlay import simulator
from ascend_overlay.simulator.kernel_registry import kernel, kernel_names, load_kernels

NEW_KERNELS = """
from ascend_overlay.simulator import memory
from ascend_overlay.simulator.kernel_registry import kernel

@kernel("310p", misreads="x")
def npu_double(x):
    return memory.adopt(2 * memory.host_alias(x))

@kernel("a2", misreads=None)
def npu_elsewhere():
    pass
"""

USE_THEM = """
import os, sys
from ascend_overlay import simulator
from ascend_overlay.simulator import kernels
kernels.__path__, kernels.__file__ = [sys.argv[1]], os.path.join(sys.argv[1], "__init__.py")

os.environ["ASCEND_OVERLAY_SIM_WRONG_OPS"] = "npu_doubel"
try:
    simulator.install("310p")
except ValueError as error:
    print(error)
assert not {"torch", "torch_npu"} & sys.modules.keys()

os.environ["ASCEND_OVERLAY_SIM_WRONG_OPS"] = "npu_double"
simulator.install("310p")
import torch, torch_npu
assert torch_npu.npu_double(torch.ones(32, device="npu")).tolist() == [2] * 16 + [0] * 16
try:
    torch_npu.npu_elsewhere()
except RuntimeError as error:
    print(error)
"""


def test_one_new_file_adds_kernels_and_a_bad_setting_can_be_corrected(tmp_path):
    folder = shutil.copytree(Path(simulator.__file__).with_name("kernels"), tmp_path / "kernels")
    (folder / "new.py").write_text(NEW_KERNELS)
    done = subprocess.run([sys.executable, "-c", USE_THEM, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Did you mean 'npu_double'?" in done.stdout
    assert "npu_elsewhere: the Ascend310P3 lacks this operator" in done.stdout


def test_the_names_read_from_source_are_the_kernels_that_load(torch_npu):
    assert "npu_swiglu" in kernel_names()
    assert kernel_names() == load_kernels().keys()


@pytest.mark.parametrize(
    ("chips", "misreads", "message"),
    [(["310P"], "x", "Allowed: 310p, a2"), ([], "x", "Allowed"), (["a2"], "y", "no parameter 'y'")],
)
def test_a_bad_declaration_is_an_error(chips, misreads, message):
    with pytest.raises(ValueError, match=message):
        kernel(*chips, misreads=misreads)(lambda x: x)
