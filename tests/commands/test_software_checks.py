"""The overlay's variables, rival plugins, the vLLM release and Mooncake."""

from functools import partial
from importlib import metadata

import pytest

from ascend_overlay.checks import overlay, versions
from ascend_overlay.checks.mooncake import check_mooncake
from ascend_overlay.checks.result import Status
from ascend_overlay.version_gates.records import load_record
from ascend_overlay.version_gates.source import Folder

FAMILY, VERSION = "mooncake-transfer-engine", "0.3.13.post1"
CPU_INDEX = "--index-url <PyTorch's CPU index>"


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("ASCEND_OVERLAY", "maybe", "Set it to one of 1, true"),
        ("ASCEND_OVERLAY_DEVICE", "sim310p", "Did you mean sim-310p"),
        ("ASCEND_OVERLAY_DEVCE", "cpu", "Did you mean ASCEND_OVERLAY_DEVICE"),
        ("ASCEND_OVERLAY_SKIP", "platform-plugin", "Take it out of ASCEND_OVERLAY_SKIP"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, name, value, fix):
    monkeypatch.setenv(name, value)
    check, _ = overlay.check_settings()
    assert not check.ok
    assert name in check.detail
    assert fix in check.fix


def test_one_bad_variable_does_not_hide_the_chosen_device(monkeypatch):
    monkeypatch.setenv("ASCEND_OVERLAY_SKIP", "nonsense")
    monkeypatch.setenv("ASCEND_OVERLAY_DEVICE", "sim-a2")
    assert overlay.check_settings()[1].device == "sim-a2"


@pytest.mark.parametrize(
    ("name", "status"), [("vllm-ascend", Status.FAILED), ("vllm-other", Status.NOTE)]
)
def test_a_rival_plugin_counts_until_it_is_shut_out(distribution, monkeypatch, name, status):
    distribution(name, "1.0", "[vllm.platform_plugins]\nrival = rival:register\n")
    check = overlay.check_plugins()
    assert (check.status, "rival" in check.detail) == (status, True)
    assert "VLLM_PLUGINS=ascend_overlay" in check.fix
    monkeypatch.setenv("VLLM_PLUGINS", "ascend_overlay")
    assert overlay.check_plugins().status is Status.OK


def test_vllms_cpu_target_fails(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    check = overlay.check_plugins()
    assert not check.ok
    assert check.fix.startswith("Unset it")


def test_another_vllm_first_on_the_path_is_noted(write, monkeypatch):
    (other := write("bin/vllm")).chmod(0o755)
    monkeypatch.setenv("PATH", str(other.parent))
    check = overlay.check_hook(600)
    assert check.status is Status.NOTE
    assert str(other) in check.detail


def test_an_unsupported_vllm_fails_unless_assumed(write, tmp_path, monkeypatch):
    write("vllm/__init__.py")
    write("vllm/_version.py", "__version__ = version = '0.9.0'\n")
    monkeypatch.setattr(versions, "installed_vllm", lambda: Folder(tmp_path))
    check, record = versions.check_vllm(None)
    assert (check.ok, check.detail) == (False, "vLLM 0.9.0 is not supported.")
    assert f"pip install vllm=={record.vllm}" in check.fix
    assert versions.check_vllm(record.vllm)[0].status is Status.NOTE


@pytest.mark.parametrize(("on_npu", "wheel"), [(True, "npu"), (False, "non-cuda")])
def test_no_mooncake_is_no_failure(monkeypatch, on_npu, wheel):
    monkeypatch.setattr("importlib.metadata.distributions", list)
    check = check_mooncake(on_npu, 600)
    assert check.ok
    assert f"pip install {FAMILY}-{wheel}==" in check.detail


@pytest.mark.parametrize(
    ("wheels", "cause"),
    [
        ({"": "0.3.14"}, "built for other hardware"),
        ({"-cuda13": "0.3.14"}, "built for other hardware"),
        ({"-non-cuda": "0.3.13"}, "older than"),
        ({"-non-cuda": VERSION, "-npu": VERSION}, "overwrite each other"),
    ],
)
def test_the_wrong_mooncake_wheel_fails(distribution, wheels, cause, monkeypatch, tmp_path):
    # The tests' own wheel must not be seen.
    found = partial(metadata.distributions, path=[str(tmp_path / "site")])
    monkeypatch.setattr(metadata, "distributions", found)
    for suffix, version in wheels.items():
        distribution(FAMILY + suffix, version)
    check = check_mooncake(False, 600)
    assert not check.ok
    assert cause in check.detail
    assert f"then `pip install {FAMILY}-non-cuda=={VERSION}`" in check.fix


@pytest.mark.parametrize(
    ("library", "on_npu", "fix"),
    [
        ("libibverbs.so.1", False, "apt-get install libibverbs1"),
        ("libllm_datadist.so", True, "source its set_env.sh"),
        ("libascendcl.so", False, f"pip install {FAMILY}-non-cuda"),
    ],
)
def test_a_mooncake_that_lacks_a_library_fails(distribution, write, library, on_npu, fix):
    distribution(f"{FAMILY}-non-cuda", VERSION)
    for module in "__init__", "engine", "store":
        write(f"site/mooncake/{module}.py")
    assert check_mooncake(on_npu, 600).status is Status.OK
    write("site/mooncake/store.py", f"raise ImportError('{library}: cannot open shared object')")
    check = check_mooncake(on_npu, 600)
    assert not check.ok
    assert library in check.detail
    assert fix in check.fix


def test_a_full_stop_in_a_value_does_not_cut_the_finding_short(monkeypatch):
    monkeypatch.setenv("ASCEND_OVERLAY_DEVICE", "no. 1")
    check, _ = overlay.check_settings()
    assert check.detail == "ASCEND_OVERLAY_DEVICE='no. 1' is unknown."
    assert check.fix.startswith("Use one of auto")


@pytest.mark.parametrize(
    ("build", "torch", "torch_npu", "fix"),
    [
        ("+empty", "2.13.0+cpu", "2.13.0.post1+dev20261216", ""),
        ("+empty", "2.14.0+cpu", "2.14.0", ""),
        ("+empty", "2.13.0+cpu", "2.14.0", "torch-npu==2.13.0"),
        ("+empty", "2.14.0+cpu", "2.13.0", "torch-npu==2.14.0"),
        ("+empty", "2.10.0+cpu", "2.10.0", f"torch==2.13.0 {CPU_INDEX},torch-npu==2.13.0"),
        ("", "2.13.0+cpu", "2.13.0", "torch==2.14.0,torch-npu==2.14.0"),
    ],
)
def test_only_an_empty_vllm_takes_torch_2_13(distribution, write, build, torch, torch_npu, fix):
    for name, version in {"vllm": f"0.35.0{build}", "torch": torch, "torch-npu": torch_npu}.items():
        distribution(name, version)
    write("site/torch/__init__.py", f"__version__ = {torch!r}")
    write("site/torch_npu/__init__.py")
    record = versions.for_this_build(load_record("0.35.0"))
    checks = versions.check_torch(record, 600), versions.check_torch_npu(record)
    assert [each.fix for each in checks if not each.ok] == [
        f"Run `pip install {pin}`." for pin in fix.split(",") if pin
    ]
