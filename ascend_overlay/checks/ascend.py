"""Checks the driver, CANN, NNAL and the cards."""

import grp
import os
import re
from pathlib import Path

from ascend_overlay.checks.child import ChildFailed, FailureKind, ask
from ascend_overlay.checks.host import CANN_HOME, CANN_OPERATORS, Host
from ascend_overlay.checks.result import Check, failed, passed, sentence
from ascend_overlay.environment import VISIBLE_DEVICES
from ascend_overlay.settings import DEVICE

# Left to itself, NNAL's script takes the ABI of the torch in whichever python3 comes first.
_NEW_ABI = "--cxx_abi=1"


def check_driver(host: Host) -> Check:
    nodes, manager = host.card_nodes(), host.root / "dev/davinci_manager"
    if host.driver_folder() is None:
        return failed(
            "driver",
            "The Ascend driver is not installed: there is no /usr/local/Ascend/driver, and "
            "/etc/ascend_install.info names no other.",
            "Install Huawei's driver and firmware (Ascend HDK) until `npu-smi info` lists the "
            "cards. In a container, mount the host's /usr/local/Ascend/driver.",
        )
    if not nodes or not manager.exists():
        return failed(
            "driver",
            f"The driver is installed, but there is no {manager if nodes else '/dev/davinciN'}.",
            "Check `npu-smi info` on the host. Give a container --device for each /dev/davinciN "
            "and for /dev/davinci_manager, /dev/devmm_svm and /dev/hisi_hdc.",
        )
    if closed := [node for node in (manager, *nodes) if not os.access(node, os.R_OK | os.W_OK)]:
        return failed(
            "driver",
            f"This user may not open {', '.join(map(str, closed))}.",
            f"Run `sudo usermod -aG {_group(closed[0])} $USER`, and log in again.",
        )
    names = ", ".join(node.name for node in nodes)
    return passed("driver", f"{_named('Driver', host.driver_version())}, with {names}.")


def check_cann(host: Host) -> Check:
    if (lack := _cann_lack(host)) is None:
        version = _named("CANN", host.cann_version())
        return passed("cann", f"{version}, at {host.environ[CANN_HOME]}.")
    if script := host.cann_script():
        detail = f"CANN is installed, but its set_env.sh is not sourced: {lack}."
        return failed("cann", detail, f"Run `source {script}` in the shell that starts vLLM.")
    return failed(
        "cann",
        f"CANN is not installed: {lack}, and there is no set_env.sh under {_places(host)}.",
        "Install the CANN toolkit and its operator package for your chip, in the version that "
        "torch-npu's README names, then run `source /usr/local/Ascend/cann/set_env.sh`. If CANN "
        "is elsewhere, source its set_env.sh.",
    )


def _cann_lack(host: Host) -> str | None:
    for name in CANN_HOME, CANN_OPERATORS:
        if not (folder := host.environ.get(name)):
            return f"{name} is not set"
        if not os.path.isdir(folder):
            return f"{name} is {folder}, which does not exist"
    return None if host.library("ascendcl") else "libascendcl.so is not on LD_LIBRARY_PATH"


def check_nnal(host: Host) -> Check:
    library, script = host.library("atb"), host.nnal_script()
    source = f"`source {script or '/usr/local/Ascend/nnal/atb/set_env.sh'} {_NEW_ABI}`"
    if library and "cxx_abi_0" in library.parts:
        detail = f"{library} is built for the old C++ ABI, and torch for the new one."
        return failed("nnal", detail, f"In a new shell, run {source}.")
    if library:
        return passed("nnal", f"{_named('NNAL', host.nnal_version())}, with {library}.")
    lack = "libatb.so, which holds the attention kernels, is not on LD_LIBRARY_PATH"
    if script:
        detail = f"NNAL is installed, but its set_env.sh is not sourced: {lack}."
        return failed("nnal", detail, f"Run {source} in the shell that starts vLLM.")
    return failed(
        "nnal",
        f"NNAL is not installed: {lack}, and there is no nnal/atb/set_env.sh under "
        f"{_places(host)}.",
        f"Install the NNAL package of your CANN's version, then run {source}.",
    )


def check_visibility(host: Host) -> Check:
    name = "visible-devices"
    if (value := host.environ.get(VISIBLE_DEVICES)) is None:
        return passed(name, f"{VISIBLE_DEVICES} is not set, so every card is visible.")
    setting = f"{VISIBLE_DEVICES}={value!r}"
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*(,\s*[0-9]{1,9}\s*)*", value):
        problem = "is no list of card numbers" if value.strip() else "hides every card"
        return failed(name, f"{setting} {problem}.", "Unset it, or list cards, as in 0,1.")
    numbers = [int(number) for number in value.split(",")]
    if numbers != (ascending := sorted(set(numbers))):
        detail = f"{setting} is not in ascending order, so torch-npu sees no card."
        return failed(name, detail, f"Set {VISIBLE_DEVICES}={','.join(map(str, ascending))}")
    if 0 < (count := len(host.card_nodes())) <= numbers[-1]:
        return failed(
            name,
            f"{setting} names card {numbers[-1]}, and the last one here is {count - 1}.",
            "Unset it, or count from 0: a container numbers its own cards, whatever their "
            "/dev/davinciN.",
        )
    return passed(name, f"{setting}.")


def check_cards(timeout: float) -> Check:
    try:
        card = ask("find_cards", timeout)
    except ChildFailed as failure:
        raised = failure.how is FailureKind.RAISED
        return failed(
            "cards",
            sentence(failure if raised else f"Asking torch-npu fails: {failure}"),
            "Check that `npu-smi info` lists a healthy card, and that the driver, CANN and "
            f"torch-npu belong together. To do without a card, set {DEVICE}=cpu.",
        )
    found = f"{card['count']} x {card['name']} (SoC version {card['soc_version']})"
    if card["chip"] is None:
        fix = f"Use a 310P, an A2 (910B) or an A3, or set {DEVICE}=cpu."
        return failed("cards", f"{found}, which is not supported.", fix)
    return passed("cards", f"{found}, served as {card['chip']}.")


def _named(product: str, version: str | None) -> str:
    return f"{product} {version or 'of unknown version'}"


def _places(host: Host) -> str:
    return " or ".join(map(str, host.prefixes()))


def _group(node: Path) -> str:
    number = node.stat().st_gid
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)
