import inspect
from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.cache_probing import attention_group, cache_manager
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState
from ascend_overlay.version_gates.adapter import is_cacheable


def _without_caching(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_kv_cache_coordinator(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if not any(map(is_cacheable, given["kv_cache_config"].kv_cache_groups)):
            given["enable_caching"] = False
        return original(**given)

    return get_kv_cache_coordinator


def _probe() -> Evidence:
    groups = [attention_group(str(window), window, bounded_replay=True) for window in (64, 128)]
    try:
        manager = cache_manager(groups)
    except AssertionError as error:
        return Evidence(True, f"two groups that cannot be cached raise {error!r}")
    return Evidence(False, f"they get a {type(manager.coordinator).__name__}")


PATCH = Patch(
    id="no-cacheable-group",
    family=Family.KV_CACHE_COORDINATOR,
    kind=Kind.WRAP,
    targets={"vllm.v1.core.kv_cache_coordinator:get_kv_cache_coordinator": _without_caching},
    versions=">=0.34.0",
    reason=(
        "With prefix caching on, which is the default, a model none of whose cache groups can be "
        "cached stops at start-up with an AssertionError."
    ),
    remove_when="vLLM's coordinator does without prefix caching when no group can use it.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vllm-ascend patches the same fault."),
    probe=_probe,
    indispensable=False,
)
