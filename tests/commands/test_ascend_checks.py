"""The driver, CANN and NNAL in the layouts that Huawei documents, and the cards."""

import os

import pytest

from ascend_overlay.checks import ascend
from tests.support.real_torch_npu import stand_in_cann

DRIVER = "usr/local/Ascend/driver/version.info"


def _failure(check):
    assert not check.ok
    assert check.fix
    return check.detail


def test_the_driver_from_absent_to_usable(host, write):
    assert "driver is not installed" in _failure(ascend.check_driver(host()))
    write(DRIVER, "Version=25.5.1\nascendhal_version=7.35.23\n")
    assert "no /dev/davinciN" in _failure(ascend.check_driver(host()))
    write("dev/davinci4")
    assert "davinci_manager" in _failure(ascend.check_driver(host()))
    write("dev/davinci_manager")
    assert ascend.check_driver(host()).detail == "Driver 25.5.1, with davinci4."


def test_a_driver_elsewhere_is_found_through_the_installers_record(host, write, tmp_path):
    write("etc/ascend_install.info", f"Driver_Install_Path_Param={tmp_path}/opt\n")
    write("opt/driver/version.info", "Version=26.0.rc1\n")
    assert host().driver_version() == "26.0.rc1"


def test_a_card_that_the_user_may_not_open(host, write, monkeypatch):
    for name in DRIVER, "dev/davinci0", "dev/davinci_manager":
        write(name)
    # File modes would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "davinci0")
    check = ascend.check_driver(host())
    assert _failure(check).endswith("dev/davinci0.")
    assert "usermod -aG" in check.fix


@pytest.mark.parametrize(
    "folder",
    ["usr/local/Ascend/cann", "usr/local/Ascend/ascend-toolkit", "home/ada/Ascend/cann", "x/cann"],
)
def test_cann_not_sourced_is_told_from_not_installed(host, write, tmp_path, folder):
    write("etc/Ascend/ascend_cann_install.info", f"Install_Path={tmp_path}/x\n")
    assert "CANN is not installed" in _failure(ascend.check_cann(host()))
    script = write(f"{folder}/set_env.sh")
    check = ascend.check_cann(host())
    assert "installed, but its set_env.sh is not sourced" in _failure(check)
    assert f"`source {script}`" in check.fix


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ({"ASCEND_OPP_PATH": ""}, "ASCEND_OPP_PATH is not set"),
        ({"ASCEND_OPP_PATH": "/no/such/opp"}, "/no/such/opp, which does not exist"),
        ({"LD_LIBRARY_PATH": ""}, "libascendcl.so is not on LD_LIBRARY_PATH"),
    ],
)
def test_cann_sourced_in_full_and_in_part(host, write, lost, cause):
    home = write("cann/set_env.sh").parent
    write(f"cann/{os.uname().machine}-linux/ascend_toolkit_install.info", "version=9.1.0\n")
    sourced = {
        "ASCEND_HOME_PATH": home,
        "ASCEND_OPP_PATH": write("cann/opp/version.info").parent,
        "LD_LIBRARY_PATH": write("cann/lib64/libascendcl.so").parent,
    }
    assert ascend.check_cann(host(**sourced)).detail == f"CANN 9.1.0, at {home}."
    assert cause in _failure(ascend.check_cann(host(**sourced | lost)))


def test_nnal_from_absent_to_sourced(host, write):
    assert "NNAL is not installed" in _failure(ascend.check_nnal(host()))
    script = write("usr/local/Ascend/nnal/atb/set_env.sh")
    check = ascend.check_nnal(host())
    assert "installed, but its set_env.sh is not sourced" in _failure(check)
    assert f"`source {script} --cxx_abi=1`" in check.fix

    (script.parent / "latest").symlink_to("9.1.0")

    def sourced(abi):
        write(script.parent / f"9.1.0/atb/cxx_abi_{abi}/lib/libatb.so")
        home = script.parent / f"latest/atb/cxx_abi_{abi}"
        return ascend.check_nnal(host(ATB_HOME_PATH=home, LD_LIBRARY_PATH=home / "lib"))

    assert "old C++ ABI" in _failure(sourced(0))
    assert sourced(1).detail.startswith("NNAL 9.1.0, with")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("", "hides every card"),
        ("0-1", "no list of card numbers"),
        ("1,0", "not in ascending order"),
        ("0,0", "not in ascending order"),
        ("4", "names card 4, and the last one here is 1"),
    ],
)
def test_visible_devices(host, write, value, cause):
    for name in "davinci4", "davinci5", "davinci_manager":
        write(f"dev/{name}")
    assert ascend.check_visibility(host(ASCEND_RT_VISIBLE_DEVICES="0,1")).ok
    assert cause in _failure(ascend.check_visibility(host(ASCEND_RT_VISIBLE_DEVICES=value)))


def test_signs_of_ascend(host, write, monkeypatch):
    monkeypatch.setattr("ascend_overlay.environment.has_torch_npu", lambda: False)
    assert host().sign_of_ascend() is None
    assert host(ASCEND_RT_VISIBLE_DEVICES="").sign_of_ascend() == "ASCEND_RT_VISIBLE_DEVICES is set"
    assert f"{write('dev/davinci0')} exists" == host().sign_of_ascend()


def test_an_unsupported_chip_is_named_by_the_real_torch_npu(monkeypatch):
    for name, value in stand_in_cann("Ascend310B1").items():
        monkeypatch.setenv(name, value)
    detail = _failure(ascend.check_cards(600))
    assert detail == "1 x Ascend310B1 (SoC version 240), which is not supported."


def test_a_torch_npu_that_sees_no_card(write, tmp_path, monkeypatch):
    write("torch/__init__.py")
    write("torch_npu/__init__.py", "class npu:\n    device_count = int")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert _failure(ascend.check_cards(600)) == "The NPU cannot be used: torch_npu sees no card."
