"""Binds a worker's threads to its card's cores. Nothing else on the host is changed."""

import os
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.npu.topology import TopologyError, cores_of_card
from ascend_overlay.logger import logger
from ascend_overlay.settings import BIND_CORES, read_settings

if TYPE_CHECKING:
    from vllm.config import ParallelConfig


def bind_to_cores(parallel: "ParallelConfig", device: Device, index: int) -> None:
    """Bind this process to its share of the cores near card `index`, or log why it is not."""
    if device.is_host:
        return
    try:
        _require_consent(parallel)
        share = cores_of_card(index, os.environ.get(device.visibility_variable), _given_cores())
        _bind_threads(share.cores)
    except (TopologyError, OSError) as reason:
        logger.info("The worker is not bound to cores, as %s.", reason)
        return
    torch.set_num_threads(min(torch.get_num_threads(), len(share.cores)))
    logger.info("The worker is bound to cores %s of NUMA node %d.", share.cores, share.node)


def _require_consent(parallel: "ParallelConfig") -> None:
    if not read_settings().bind_cores:
        raise TopologyError(f"{BIND_CORES} is off")
    if parallel.numa_bind:
        raise TopologyError("--numa-bind has bound it")
    if os.environ.get("CPU_AFFINITY_CONF"):
        raise TopologyError("CPU_AFFINITY_CONF leaves that to torch_npu")


@cache
def _given_cores() -> frozenset[int]:
    """Return the cores that the process began with, which a second engine in it divides anew."""
    return frozenset(os.sched_getaffinity(0))


def _bind_threads(cores: list[int]) -> None:
    # A new thread inherits its maker's cores, so only those made meanwhile need another pass.
    bound: set[str] = set()
    while threads := set(os.listdir("/proc/self/task")) - bound:
        for thread in threads:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
        bound |= threads
