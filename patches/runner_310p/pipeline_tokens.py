from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_HANDLER = "vllm.v1.worker.cpu.pp_utils:PPHandler"


def _pass_on_the_host(handler: Any) -> None:
    from torch.distributed import ProcessGroup, destroy_process_group
    from vllm.distributed import get_pp_group

    stages = get_pp_group()
    if isinstance(handler.broadcast_group, ProcessGroup):  # or each wake-up would leave one more
        stages.barrier()  # a stage that is still connecting to the group would fail
        destroy_process_group(handler.broadcast_group)
    handler.broadcast_group = stages.cpu_group


def _probe() -> Evidence:
    from types import SimpleNamespace

    import torch
    from vllm.distributed import parallel_state
    from vllm.v1.worker.cpu.pp_utils import PPHandler

    from ascend_overlay.patches.probing import replaced

    first_of_two = SimpleNamespace(
        is_last_rank=False,
        last_rank=1,
        world_size=2,
        cpu_group="host",
        make_sibling_device_group=lambda **_: "device",
    )
    with replaced(parallel_state, "_PP", first_of_two):
        handler = PPHandler(max_num_reqs=1, device=torch.device("cpu"))
    group = handler.broadcast_group
    return Evidence(group != "host", f"host tokens cross two stages on the {group}'s group")


PATCH = Patch(
    id="pipeline-tokens",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={f"{_HANDLER}.__init__[tokens]": _pass_on_the_host},
    versions=">=0.34.0",
    reason=(
        "Pipeline parallelism fails at the first sampled token. vLLM broadcasts the host's tensors "
        "on the card's process group. The patch gives its handler the host's group."
    ),
    remove_when="vLLM's handler uses the host's group.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "On a CPU, the device's group is the host's."),
    probe=_probe,
    relies_on=(
        # The runner's TokenRelay takes the handler's group, and is called in its place.
        *members(_HANDLER, "broadcast", "broadcast_group", "get_prev_sampled_outputs"),
        *members(_HANDLER, "last_rank", "on_req_idx_freed", "receive"),
        *members("vllm.distributed.parallel_state:GroupCoordinator", "barrier", "cpu_group"),
    ),
)
