from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState
from ascend_overlay.plan import process


def _here_in_a_plan(original: Callable[[Callable[[], Any]], Any]) -> Callable[..., Any]:
    def _run_in_subprocess(fn: Callable[[], Any]) -> Any:
        return fn() if process.is_planning else original(fn)

    return _run_in_subprocess


def _probe() -> Evidence:
    from contextlib import suppress
    from unittest import mock

    from vllm.model_executor.models import registry

    with (
        mock.patch.object(process, "is_planning", True),
        mock.patch("subprocess.run", side_effect=InterruptedError) as run,
        suppress(InterruptedError),
    ):
        registry._run_in_subprocess(int)
    where = "in a new interpreter" if run.called else "in its own process"
    return Evidence(run.called, f"a plan inspects the model's class {where}")


PATCH = Patch(
    id="plan-inspection",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"vllm.model_executor.models.registry:_run_in_subprocess": _here_in_a_plan},
    versions=">=0.34.0",
    reason=(
        "The first `ascend-overlay plan` of an architecture imports vLLM twice. vLLM inspects the "
        "model's class in a new interpreter to keep CUDA out of its own, and a plan uses no CUDA."
    ),
    remove_when="vLLM lets its caller inspect a model in its own process.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "A server needs the other interpreter."),
    probe=_probe,
    indispensable=False,
)
