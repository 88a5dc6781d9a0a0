"""The allocator's variable, and binding to cores, on a mock npu-smi and a sysfs of files."""

import logging
import os
import threading
from types import SimpleNamespace

import pytest

from ascend_overlay.devices.npu import topology
from ascend_overlay.devices.npu.allocator import prefer_expandable_segments
from ascend_overlay.devices.npu.topology import TopologyError, cores_of_card
from ascend_overlay.errors import OverlayError
from ascend_overlay.settings import BIND_CORES, read_settings

OWN, GENERAL, CUDA = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
ON = "expandable_segments:True"
EVERY_CORE = set(range(64))

# Each chip as (NPU, chip on it, logical id, PCI bus, node).
DUOS = [(2, 0, 0, "01", 0), (2, 1, 1, "01", 0), (5, 0, 2, "C1", 1), (5, 1, 3, "C1", 1)]
A2 = [(0, 0, 0, "C1", 1), (1, 0, 1, "01", 0), (2, 0, 2, "C2", 1), (3, 0, 3, "81", 1)]
A3 = [(n // 2, n % 2, n, f"{n + 0x90:X}", n % 2) for n in range(12)]


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({}, {OWN: ON}),
        ({OWN: ""}, {OWN: ON}),
        ({OWN: "base_addr_aligned_kb:16,"}, {OWN: f"base_addr_aligned_kb:16,{ON}"}),
        ({GENERAL: "roundup_power2_divisions:4"}, {GENERAL: f"roundup_power2_divisions:4,{ON}"}),
        ({OWN: "expandable_segments:False"}, {}),
        ({OWN: ON}, {}),
        ({OWN: "max_split_size_mb:32"}, {}),
        ({GENERAL: "garbage_collection_threshold:0.6"}, {}),
        ({CUDA: "expandable_segments:False"}, {}),
    ],
)
def test_expandable_segments_are_on_unless_the_user_decided(monkeypatch, given, changes):
    monkeypatch.setattr(os, "environ", dict(given))
    prefer_expandable_segments()
    assert os.environ == given | changes


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes a host of these chips. Only its own npu-smi is on the path."""

    def write(name, text):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
        return file

    def make(chips, nodes=("0-31", "32-63"), siblings=None):
        two_chips = any(chip for _, chip, *_ in chips)
        mapping, summary = ["\tNPU ID   Chip ID   Chip Logic ID   Chip Name"], ["| NPU  Name |"]
        for npu, chip, logical, bus, node in chips:
            mapping += [f"\t{npu}   {chip}   {logical}   Ascend 910B3", f"\t{npu}   2   -   Mcu"]
            summary += [
                f"| {npu}     910B3     | OK            | 93.1    40     0 / 0 |",
                f"| {chip}     {logical if two_chips else ''}    | 0000:{bus}:00.0  | 0   0 / 0 |",
                "+=========+=========+",
            ]
            write(f"bus/pci/devices/0000:{bus.lower()}:00.0/numa_node", node)
        summary += ["| NPU  Chip | Process id |", "| 0  0 | 4242 | python |", "| 1  0 | 77 | x |"]
        for number, cores in enumerate(nodes):
            write(f"devices/system/node/node{number}/cpulist", cores)
        for core, listed in (siblings or {}).items():
            write(f"devices/system/cpu/cpu{core}/topology/thread_siblings_list", listed)
        summary, mapping = "\n".join(summary), "\n".join(mapping)
        script = f'case "$*" in info) echo "{summary}";; "info -m") echo "{mapping}";; esac'
        write("bin/npu-smi", f"#!/bin/sh\n{script}").chmod(0o755)
        return tmp_path

    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(topology, "SYSFS", tmp_path)
    return make


@pytest.mark.parametrize("chips", [DUOS, A2, A3], ids=["310p", "a2", "a3"])
def test_the_chips_of_a_node_divide_its_cores_evenly(host, chips):
    host(chips)
    shares = [cores_of_card(index, None, EVERY_CORE) for index in range(len(chips))]
    assert [share.node for share in shares] == [node for *_, node in chips]
    for node in 0, 1:
        parts = [share.cores for share in shares if share.node == node]
        assert [core for part in parts for core in part] == [*range(32 * node, 32 * node + 32)]
        assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_a_chip_gets_the_same_cores_whichever_others_are_visible(host):
    host(DUOS)
    expected = (1, [*range(48, 64)])
    assert cores_of_card(0, "3", EVERY_CORE) == cores_of_card(1, "1, 3", EVERY_CORE) == expected


def test_a_container_numbers_its_chips_from_zero(host):
    host([(6, 0, 6, "01", 0), (4, 0, 4, "C1", 1)])
    assert [cores_of_card(index, None, EVERY_CORE).node for index in (0, 1)] == [1, 0]


def test_only_the_given_cores_are_divided(host):
    host(DUOS)
    allowed = {*range(24, 40)}
    assert [cores_of_card(index, None, allowed).cores[0] for index in range(4)] == [24, 28, 32, 36]


def test_two_workers_do_not_share_a_physical_core(host):
    siblings = {core: f"{core % 8},{core % 8 + 8}" for core in range(16)}
    host(DUOS[:2], nodes=["0-3,8-11"], siblings=siblings)
    assert cores_of_card(1, None, EVERY_CORE).cores == [2, 3, 10, 11]


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("bin/npu-smi", None, "No such file"),
        ("bin/npu-smi", "#!/bin/sh\nexit 3", "exit status 3"),
        ("bin/npu-smi", "#!/bin/sh\necho dcmi failed", "lists no chip 0"),
        ("bin/npu-smi", "#!/bin/sh\necho 0 0 0 Ascend", "no PCI address"),
        ("bus/pci/devices/0000:01:00.0/numa_node", None, "No such file"),
        ("bus/pci/devices/0000:01:00.0/numa_node", "-1", "no NUMA node"),
        ("devices/system/node/node0/cpulist", "0-6", "may use 7 cores"),
        ("devices/system/node/node0/cpulist", "", "may use 0 cores"),
    ],
)
def test_a_host_that_gives_no_share_says_why(host, file, text, reason):
    path = host(DUOS) / file
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(TopologyError, match=reason):
        cores_of_card(0, None, EVERY_CORE)


@pytest.fixture
def bind(host, npu, monkeypatch, caplog):
    """Binds this process for a card whose node has one core, and gives the log and the cores."""
    import torch

    from ascend_overlay.logger import logger
    from ascend_overlay.runner.distributed import affinity

    given, threads, stop = os.sched_getaffinity(0), torch.get_num_threads(), threading.Event()
    (other := threading.Thread(target=stop.wait)).start()
    host(DUOS[:1], nodes=[max(given)])
    monkeypatch.setattr(topology, "MIN_CORES", 1)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)

    def run(numa_bind=False):
        affinity.bind_to_cores(SimpleNamespace(numa_bind=numa_bind), npu, 0)
        (line,) = caplog.messages
        (cores,) = {frozenset(os.sched_getaffinity(thread)) for thread in (0, other.native_id)}
        return line, cores

    yield run
    stop.set()
    affinity._bind_threads(list(given))
    torch.set_num_threads(threads)


def test_every_thread_is_bound_and_no_other_process(bind):
    core, parents = max(os.sched_getaffinity(0)), os.sched_getaffinity(os.getppid())
    assert bind() == (f"The worker is bound to cores [{core}] of NUMA node 0.", {core})
    assert os.sched_getaffinity(os.getppid()) == parents


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        (BIND_CORES, "Off", f"{BIND_CORES} is off"),
        ("CPU_AFFINITY_CONF", "1", "CPU_AFFINITY_CONF"),
        ("ASCEND_RT_VISIBLE_DEVICES", "7", "lists no chip 7"),
        (BIND_CORES, "1", "--numa-bind"),
    ],
)
def test_an_unbound_worker_logs_one_line(bind, monkeypatch, variable, value, reason):
    given = os.sched_getaffinity(0)
    monkeypatch.setenv(variable, value)
    line, cores = bind(numa_bind=reason == "--numa-bind")
    assert reason in line
    assert cores == given


def test_a_bad_value_of_the_switch_is_refused():
    with pytest.raises(OverlayError, match="neither on nor off"):
        read_settings({BIND_CORES: "auto"})
