import socket
from collections.abc import Callable

from ascend_overlay.api import Evidence, Kind, Patch, Upstream, UpstreamState


def _with_host(original: Callable[[], str]) -> Callable[[], str]:
    def random_uuid() -> str:
        return f"{socket.gethostname()}-{original()}"

    return random_uuid


def _probe() -> Evidence:
    from vllm.utils import random_uuid

    made = random_uuid()
    return Evidence(not made.startswith(f"{socket.gethostname()}-"), f"a new id is {made}")


PATCH = Patch(
    id="host-in-ids",
    family="site",
    kind=Kind.WRAP,
    targets={"vllm.utils:random_uuid": _with_host},
    versions=">=0.34.0",
    reason="Behind a load balancer, a response's id does not say which host's log to read.",
    remove_when="vLLM has a setting for a prefix to its ids.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "It is one site's habit."),
    probe=_probe,
    indispensable=False,
)
