"""Finds the cores that are nearest to a card, from npu-smi and sysfs."""

import os
import re
import subprocess
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

SYSFS = Path("/sys")
# The model's thread, torch_npu's two that launch and release, and one for all the rest.
MIN_CORES = 4
_TIMEOUT_SECONDS = 30

# In `npu-smi info -m`: the NPU, the chip on it and its logical id, of which an MCU has none.
_MAPPING_ROW = re.compile(r"^\s*(\d+)\s+(\d+)\s+(\d+)\s", re.MULTILINE)
# In `npu-smi info` a chip has two rows. One begins with the NPU, and the next with the chip.
_SUMMARY_ROWS = re.compile(
    r"^\|\s*(\d+)\s.*\n\|\s*(\d+)[^|]*\|\s*([\da-f]{4}:[\da-f]{2}:[\da-f]{2}\.\d)\s",
    re.MULTILINE | re.IGNORECASE,
)


class TopologyError(Exception):
    """Says why a card has no cores of its own."""


class CoreShare(NamedTuple):
    """Holds one chip's part of a NUMA node."""

    node: int
    cores: list[int]


def cores_of_card(index: int, visible: str | None, allowed: Set[int]) -> CoreShare:
    """Return a card's part of the `allowed` cores of its node, or raise TopologyError.

    `visible` is ASCEND_RT_VISIBLE_DEVICES, and `index` counts within it. Every chip of the node has
    a part, visible or not, so servers that know nothing of each other get different cores.
    """
    try:
        nodes = [_node_of(address) for address in _pci_addresses()]
        chip = int(visible.split(",")[index]) if visible else index
        if not 0 <= chip < len(nodes):
            raise TopologyError(f"npu-smi lists no chip {chip}")
        if (node := nodes[chip]) < 0:
            raise TopologyError("the system gives its card no NUMA node")
        of_node = _read_cores(SYSFS / f"devices/system/node/node{node}/cpulist")
        cores = sorted(allowed & of_node, key=_by_physical_core)
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        raise TopologyError(f"the topology cannot be read ({error})") from None
    place, chips = nodes[:chip].count(node), nodes.count(node)
    if len(cores) < MIN_CORES * chips:
        raise TopologyError(
            f"it may use {len(cores)} cores of NUMA node {node}, and each of that node's {chips} "
            f"chips needs {MIN_CORES}"
        )
    first, stop = (len(cores) * edge // chips for edge in (place, place + 1))
    return CoreShare(node, sorted(cores[first:stop]))


def _pci_addresses() -> list[str]:
    """Return each chip's address, in the order of CANN's numbers. A 300I Duo's two share one."""
    rows = _SUMMARY_ROWS.findall(_npu_smi("info"))
    addresses = {(npu, chip): address.lower() for npu, chip, address in rows}
    chips = sorted(_MAPPING_ROW.findall(_npu_smi("info", "-m")), key=lambda row: int(row[2]))
    if any((npu, chip) not in addresses for npu, chip, _ in chips):
        raise TopologyError("npu-smi gives no PCI address for a chip")
    return [addresses[npu, chip] for npu, chip, _ in chips]


def _npu_smi(*arguments: str) -> str:
    return subprocess.run(
        ["npu-smi", *arguments],
        env=os.environ | {"LC_ALL": "C"},
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
        check=True,
    ).stdout


def _node_of(address: str) -> int:
    return int((SYSFS / "bus/pci/devices" / address / "numa_node").read_text())


def _by_physical_core(core: int) -> tuple[int, int]:
    """Keep a core's hardware threads together, or two workers would each get one of them."""
    siblings = SYSFS / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list"
    return min(_read_cores(siblings)) if siblings.exists() else core, core


def _read_cores(file: Path) -> set[int]:
    """Read a list such as 0-3,8."""
    ranges = (part.split("-") for part in re.findall(r"[\d-]+", file.read_text()))
    return {core for ends in ranges for core in range(int(ends[0]), int(ends[-1]) + 1)}
