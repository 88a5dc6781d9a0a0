import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from ascend_overlay import simulator

LIFE_OF_A_PROCESS = """
import os, sys
from ascend_overlay import simulator
from ascend_overlay.simulator import counters, settings
assert "torch" not in sys.modules
simulator.install("310p")
import torch, torch_npu

def in_a_fork():
    if (child := os.fork()) == 0:
        try:
            sys.exit(0 if torch.ones(2, device="npu").sum().item() == 2 else 1)
        except RuntimeError as error:
            sys.exit(2 if "forked subprocess" in str(error) else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

assert in_a_fork() == 0 and not torch.npu.is_initialized()
torch.npu.set_device(1)
assert counters.snapshot()["card"] == 6 and torch.npu.is_initialized()
assert in_a_fork() == 2

kept = torch.ones(2, 32, device="npu:1")
assert torch.npu.mem_get_info()[1] == 2**29
try:
    torch_npu.npu_swiglu(kept)
except RuntimeError as error:
    print(error, flush=True)
assert "npu_swiglu" not in counters.snapshot()["launches"]
torch.accelerator.empty_host_cache()
"""

LIBRARIES_THAT_PROBE = """
from ascend_overlay import simulator
simulator.install("310p")
import torch._dynamo
from transformers import AutoModel, LlamaModel
from vllm import LLM
"""


def run(code, **variables):
    environ = {k: v for k, v in os.environ.items() if not k.startswith("ASCEND_OVERLAY")}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environ | variables, capture_output=True, text=True)


@pytest.fixture
def path_with_real_torch_npu(tmp_path):
    """Return a path with a torch-npu that torch autoloads and that fails, as without CANN."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so')")
    info = tmp_path / "torch_npu-2.14.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: torch-npu\nVersion: 2.14.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    return str(tmp_path)


def test_a_process_reads_its_settings_forks_and_exits_cleanly(path_with_real_torch_npu):
    done = run(
        LIFE_OF_A_PROCESS,
        PYTHONPATH=path_with_real_torch_npu,
        ASCEND_RT_VISIBLE_DEVICES="4,6",
        ASCEND_OVERLAY_SIM_MEMORY_GIB="0.5",
        ASCEND_OVERLAY_SIM_MISSING_OPS="npu_swiglu",
    )
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr
    assert done.stdout.startswith("npu_swiglu: the installed kernel library lacks this operator")


def test_libraries_that_probe_for_an_npu_still_import():
    done = run(LIBRARIES_THAT_PROBE)
    assert done.returncode == 0, done.stderr


def test_a_torch_npu_that_is_already_loaded_is_an_error():
    code = "import sys; sys.modules['torch_npu'] = sys" + LIBRARIES_THAT_PROBE
    assert "already loaded a torch_npu" in run(code).stderr


def test_the_stand_in_describes_a_310p(torch_npu):
    simulator.install("310p")
    assert sys.modules["torch_npu"] is torch_npu
    assert importlib.util.find_spec("torch_npu") is torch_npu.__spec__
    assert torch_npu.npu is torch.npu
    torch.npu.set_device("npu:0")
    torch.npu.set_compile_mode(jit_compile=False)
    assert (torch.npu.get_soc_version(), torch.npu.get_device_name(0)) == (202, "Ascend310P3")
    assert (torch.npu.device_count(), torch.npu.current_device()) == (8, 0)
    assert torch.npu.is_available()
    assert not torch.npu.is_bf16_supported()


def test_an_unknown_chip_is_refused():
    with pytest.raises(ValueError, match="Did you mean '310p'"):
        simulator.install("310P")
