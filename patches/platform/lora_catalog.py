from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import REQUEST, SCHEDULER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_CORE = "vllm.v1.engine.core:EngineCore"
_METHODS = ("add_lora", "list_loras", "pin_lora", "remove_lora")


def _catalog(core: Any) -> Any:
    from ascend_overlay.runner.lora.catalog import Catalog

    if not hasattr(core, "_lora_catalog"):
        capacity = core.vllm_config.lora_config.max_cpu_loras
        core._lora_catalog = Catalog(core.model_executor, core.scheduler, capacity)
    return core._lora_catalog


def _admit_first(original: Callable[..., None]) -> Callable[..., None]:
    def add_request(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        if request.lora_request:
            _catalog(self).admit(request)
        original(self, request, *args, **kwargs)

    return add_request


def _ask_catalog(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.vllm_config.lora_config is None:
            return original(self, *args, **kwargs)  # which says that LoRA is off
        return getattr(_catalog(self), original.__name__)(*args, **kwargs)

    return method


def _probe() -> Evidence:
    from unittest.mock import Mock

    from vllm import SamplingParams
    from vllm.config import LoRAConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

    from ascend_overlay.patches.probing import tiny_scheduler
    from ascend_overlay.runner.lora.catalog import Reading

    core = object.__new__(EngineCore)
    core.scheduler, core.vllm_config = tiny_scheduler(), Mock(lora_config=LoRAConfig())
    core.model_executor = Mock(collective_rpc=Mock(return_value=[Reading(error="It is absent.")]))
    adapter = LoRARequest("probe", 1, "/absent")
    core.add_request(Request("probe", [1, 2], SamplingParams(), None, lora_request=adapter))
    count = core.scheduler.schedule().total_num_scheduled_tokens
    return Evidence(count > 0, f"tokens scheduled for a request whose adapter is absent: {count}")


PATCH = Patch(
    id="lora-catalog",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        f"{_CORE}.add_request": _admit_first,
        **dict.fromkeys(members(_CORE, *_METHODS), _ask_catalog),
    },
    versions=">=0.34.0",
    reason=(
        "A request whose LoRA adapter cannot be loaded stops the engine, and an adapter that is "
        "replaced in place is served the blocks of its old weights. The patch has the workers "
        "check an adapter when it is first named, and gives the scheduler its digest for its path."
    ),
    remove_when="vLLM fails such a request alone, and hashes blocks by an adapter's content.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "The server warns of the stale blocks."),
    probe=_probe,
    relies_on=(
        *members(_CORE, "model_executor", "scheduler", "vllm_config"),
        *members(SCHEDULER, "grammar_compile_error_reqs", "requests"),
        *members(REQUEST, "block_hashes", "lora_request", "status", "update_block_hashes"),
        f"{REQUEST}.structured_output_request",
        "vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys",
    ),
)
