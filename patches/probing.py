"""What several probes share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Evidence


class RefusingExecutor:
    """Stops an engine's start-up from inside its own process."""

    REASON = "the probe's executor refuses to start"

    def __init__(self, config: object) -> None:
        raise OverlayError(self.REASON)


def has_provider(*operators: Any) -> Evidence:
    """Whether vLLM's own operators have an implementation under the name that we register."""
    providers = {operator.name: sorted(operator.impls) for operator in operators}
    needed = any(PLUGIN_NAME not in names for names in providers.values())
    return Evidence(needed, f"providers: {providers}")


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def reaches_rotary_kernel(call: Callable[[], object]) -> Evidence:
    """Whether `call` rotates through the device's kernel or vLLM's pluggable operator."""
    from vllm import ir

    from ascend_overlay.devices.selection import current_device

    calls = []

    def kernel(query: Any, key: Any, *_: Any) -> tuple[Any, Any]:
        calls.append(True)
        return query, key

    def operator(positions: Any, query: Any, key: Any, *_: Any) -> tuple[Any, Any]:
        return kernel(query, key)

    device: Any = current_device()
    device.kernels = SimpleNamespace(rotary=kernel)
    with replaced(ir, "ops", SimpleNamespace(rotary_embedding=operator)):
        call()
    return Evidence(not calls, f"calls that reached a pluggable rotary kernel: {len(calls)}")
