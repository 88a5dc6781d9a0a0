"""Assigns each worker its card, and passes the overlay's variables to Ray's workers."""

import os
from typing import TYPE_CHECKING

from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.distributed.affinity import bind_to_cores
from ascend_overlay.settings import SWITCH

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

_RAY_COPY_LIST = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def prepare_ray(parallel: "ParallelConfig") -> None:
    """Put the overlay's variables in the environment with which Ray starts its workers.

    vLLM itself hands them the driver's variables only after they have imported it.
    """
    ours = {name: value for name, value in os.environ.items() if name.startswith(SWITCH)}
    environment = dict(parallel.ray_runtime_env or {})
    environment["env_vars"] = environment.get("env_vars", {}) | ours
    parallel.ray_runtime_env = environment
    # Data-parallel engines get a list of their own.
    listed = filter(None, os.environ.get(_RAY_COPY_LIST, "").split(","))
    os.environ[_RAY_COPY_LIST] = ",".join(sorted({*listed, *ours}))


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
