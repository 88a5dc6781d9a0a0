"""Loading the real torch-npu beside the CUDA build of torch."""

import json
import os
import signal
from importlib import metadata
from unittest import mock

import pytest

from ascend_overlay.installation import package_folder
from ascend_overlay.patching.index import find, load_early_patches
from ascend_overlay.torch_npu_loading import remembered
from tests.support.processes import last_line, overlay_on, python, refusal
from tests.support.real_torch_npu import stand_in_cann, torch_npu_folder, without_cann

# Prints how many trials ran, and the sum of a tensor that has been to the card and back.
LOAD = """
    import sys
    started = []
    sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[1]))
    import torch, torch_npu
    trials = sum("torch_npu_loading.trial" in str(command) for command in started)
    print(trials, torch.arange(5).npu().cpu().sum().item())
"""


def on_a_card(cache, **others):
    return overlay_on("auto", XDG_CACHE_HOME=cache, **stand_in_cann("310p") | others)


def probe(patch_id, env):
    with mock.patch.dict(os.environ, env):
        return find(load_early_patches(), patch_id).probe()


def test_stock_aborts_and_with_the_overlay_it_loads():
    stock = probe("torch-npu-allocator-keys", stand_in_cann("310p"))
    assert stock == (True, f"`import torch_npu` ends its process with {-signal.SIGABRT}")
    patched = probe("torch-npu-allocator-keys", overlay_on(**stand_in_cann("310p")))
    assert patched == (False, "`import torch_npu` ends its process with 0")


@pytest.mark.parametrize(
    "patch_id", [p.id for p in load_early_patches() if p.id != "torch-npu-allocator-keys"]
)
def test_the_other_probes_see_the_fault_on_stock_and_not_once_patched(patch_id):
    assert probe(patch_id, without_cann()).needed
    assert not probe(patch_id, overlay_on(**without_cann())).needed


def test_a_damaged_answer_is_replaced_by_one_trial_and_then_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file = remembered.file_for(package_folder("torch"), torch_npu_folder() / "torch_npu")
    file.parent.mkdir()
    file.write_text('{"verdict": "wor')
    assert last_line(LOAD, env=on_a_card(tmp_path)) == "1 10"
    assert json.loads(file.read_text())["verdict"] == "works"
    assert last_line(LOAD, env=on_a_card(tmp_path)) == "0 10"


def test_a_failed_trial_stops_with_the_way_to_a_cpu_torch_and_is_remembered(tmp_path):
    # As with a torch that shares a key which the workaround does not know: the trial really aborts.
    (tmp_path / "sitecustomize.py").write_text(
        "from ascend_overlay.torch_npu_loading import allocator_keys as keys\n"
        "keys.SHARED_KEYS = keys.SHARED_KEYS[:1]\n"
    )
    path = os.pathsep.join([str(tmp_path), without_cann()["PYTHONPATH"]])
    message = refusal(python("import torch_npu", env=on_a_card(tmp_path, PYTHONPATH=path)))
    (file,) = (tmp_path / "ascend-overlay").iterdir()
    assert "failed in a trial process: it died of SIGABRT" in message
    assert "Install the CPU build of torch: `pip install" in message
    assert f" torch=={metadata.version('torch').partition('+')[0]} torchvision==" in message
    assert f"delete {file}" in message
    # With no sitecustomize, a second trial would succeed.
    choose = "from ascend_overlay.devices.selection import current_device; current_device()"
    passed_on = refusal(python(choose, env=on_a_card(tmp_path)))
    assert message.removeprefix("ascend-overlay: ").rstrip(".") in passed_on


def test_nothing_is_done_on_a_cpu_torch(tmp_path):
    """With empty packages, as the environment has only the one torch."""
    for name in ("torch/__init__.py", "torch/lib/libc10.so", "torch_npu/_C.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "torch_npu/__init__.py").write_text("import torch, torch_npu._C")
    env = overlay_on(PYTHONPATH=tmp_path, XDG_CACHE_HOME=tmp_path / "cache")
    code = (
        "import sys, torch_npu; print('ascend_overlay.torch_npu_loading.workaround' in sys.modules)"
    )
    assert last_line(code, env=env) == "False"
    assert not (tmp_path / "cache").exists()
    (tmp_path / "torch/lib/libc10_cuda.so").touch()
    assert "failed in a trial process" in refusal(python(code, env=env))
