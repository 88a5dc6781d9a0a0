from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState
from ascend_overlay.plan import process


def _one_node_in_a_plan(original: Callable[..., list[bool]]) -> Callable[..., list[bool]]:
    def in_the_same_node_as(pg: Any, *args: Any, **kwargs: Any) -> list[bool]:
        return [True] * pg.size() if process.is_planning else original(pg, *args, **kwargs)

    return in_the_same_node_as


def _no_queue_in_a_plan(original: Callable[..., Any]) -> Callable[..., Any]:
    def create_from_process_group(*args: Any, **kwargs: Any) -> Any:
        return None if process.is_planning else original(*args, **kwargs)

    return create_from_process_group


def _probe() -> Evidence:
    from contextlib import suppress
    from unittest import mock

    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.distributed.parallel_state import in_the_same_node_as

    group = mock.Mock(rank=1, world_size=2, size=lambda: 2)
    group.broadcast_obj.side_effect = KeyboardInterrupt  # vLLM would ignore an Exception
    with mock.patch.object(process, "is_planning", True):
        with suppress(KeyboardInterrupt):
            in_the_same_node_as(group)
        with suppress(KeyboardInterrupt):
            MessageQueue.create_from_process_group(group, 1024, 1)
    waits = group.broadcast_obj.call_count
    return Evidence(
        waits > 0, f"a planned rank waits for another {waits} times as it joins a group"
    )


PATCH = Patch(
    id="plan-without-peers",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        "vllm.distributed.parallel_state:in_the_same_node_as": _one_node_in_a_plan,
        "vllm.distributed.device_communicators.shm_broadcast:"
        "MessageQueue.create_from_process_group": _no_queue_in_a_plan,
    },
    versions=">=0.34.0",
    reason=(
        "`ascend-overlay plan` hangs with several devices. It starts one rank of each pipeline "
        "stage, and vLLM's groups wait for the others to open their shared memory."
    ),
    remove_when="vLLM can start one rank of a deployment alone.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM has no dry run of a worker."),
    probe=_probe,
)
