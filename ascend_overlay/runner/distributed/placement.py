"""Assigns each worker its card and its share of the host, and passes variables on to Ray."""

import os
import socket
from typing import TYPE_CHECKING

from torch import distributed

from ascend_overlay.devices.interface import Device
from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.distributed.affinity import bind_to_cores
from ascend_overlay.settings import SWITCH

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

_RAY_COPY_LIST = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
_POOL_PREFIX = "MOONCAKE_"
_LOCAL_ENGINES = "local_engines"


def prepare_placement(config: "VllmConfig", device: Device) -> None:
    """Check and record, in the front end, what this host is to run."""
    parallel = config.parallel_config
    # In a dense model's engine, vLLM resets the data-parallel sizes to 1.
    recorded = config.additional_config[PLUGIN_NAME]
    recorded.setdefault(_LOCAL_ENGINES, parallel.data_parallel_size_local)
    if parallel.use_ray or parallel.data_parallel_backend == "ray":
        _prepare_ray(parallel)
    elif parallel.data_parallel_size > 1:
        _check_visible_cards(parallel, device)


def _check_visible_cards(parallel: "ParallelConfig", device: Device) -> None:
    """Refuse too short a list, on which vLLM would fail while it starts the engines."""
    listed = os.environ.get(device.visibility_variable or "")
    # A script that runs one engine of several sets the local rank, and leaves the local size alone.
    if not listed or parallel.data_parallel_rank_local is not None:
        return
    engines, each = parallel.data_parallel_size_local, parallel.local_world_size
    if engines * each > len(listed.split(",")):
        raise OverlayError(
            f"This host's {engines} data-parallel engines need {engines * each} cards, and "
            f"{device.visibility_variable} is {listed}. List more, or lower "
            "--data-parallel-size-local and start the other engines on other hosts."
        )


def _prepare_ray(parallel: "ParallelConfig") -> None:
    """Put the overlay's variables in the environment with which Ray starts its workers.

    vLLM itself hands them the driver's variables only after they have imported it.
    """
    ours = {name: value for name, value in os.environ.items() if name.startswith(SWITCH)}
    environment = dict(parallel.ray_runtime_env or {})
    environment["env_vars"] = environment.get("env_vars", {}) | ours
    parallel.ray_runtime_env = environment
    # Data-parallel engines get a list of their own, and their schedulers join the pool.
    pools = (name for name in os.environ if name.startswith(_POOL_PREFIX))
    listed = filter(None, os.environ.get(_RAY_COPY_LIST, "").split(","))
    os.environ[_RAY_COPY_LIST] = ",".join(sorted({*listed, *ours, *pools}))


def claim_card(parallel: "ParallelConfig", local_rank: int, device: Device) -> int:
    """Return the index of the worker's card, among those visible, and bind to its cores.

    That comes first, so that the memory which the worker then touches lies on the card's node.
    """
    from vllm.platforms import current_platform
    from vllm.platforms.interface import set_assigned_physical_gpu_ids

    if parallel.assigned_physical_gpu_ids is None:
        local_rank = parallel.get_local_gpu_index(local_rank)
    else:  # the list holds only this data-parallel engine's cards
        set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    try:
        index: int = current_platform.logical_device_id_to_visible_device_id(local_rank)
    except (IndexError, RuntimeError, ValueError) as error:
        listed = os.environ.get(device.visibility_variable)
        raise OverlayError(
            f"Worker {local_rank} has no card, with {device.visibility_variable}={listed} "
            f"({error}). List a card's number for each worker, or lower the parallel sizes."
        ) from None
    bind_to_cores(parallel, device, index)
    return index


def count_workers_on_host(config: "VllmConfig") -> int:
    """Return how many of the deployment's workers share this host. All workers must call it."""
    from vllm.distributed import get_world_group

    parallel = config.parallel_config
    if parallel.data_parallel_size == 1:  # a dense model's engines know nothing of each other
        engines: int = config.additional_config[PLUGIN_NAME][_LOCAL_ENGINES]
        return int(max(engines, 1) * parallel.local_world_size)
    # No flag tells where the engines of other servers run.
    world, own = get_world_group(), socket.gethostname()
    hosts = [""] * world.world_size
    distributed.all_gather_object(hosts, own, group=world.cpu_group)
    return hosts.count(own)
