from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.cache_probing import attention_group
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _add_their_specs(original: Callable[..., None]) -> Callable[..., None]:
    def add_kv_sharing_layers_to_kv_cache_groups(
        shared_kv_cache_layers: dict[str, str], kv_cache_groups: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(shared_kv_cache_layers, kv_cache_groups, *args, **kwargs)
        for group in kv_cache_groups:
            specs = getattr(group.kv_cache_spec, "kv_cache_specs", {})
            specs |= {x: specs[y] for x, y in shared_kv_cache_layers.items() if y in specs}

    return add_kv_sharing_layers_to_kv_cache_groups


def _probe() -> Evidence:
    from vllm.v1 import kv_cache_interface as interface
    from vllm.v1.worker.utils import add_kv_sharing_layers_to_kv_cache_groups

    spec = attention_group("a").kv_cache_spec
    mixed = interface.UniformTypeKVCacheSpecs(spec.block_size, kv_cache_specs={"a": spec})
    group = interface.KVCacheGroupSpec(["a"], mixed)
    add_kv_sharing_layers_to_kv_cache_groups({"b": "a"}, [group])
    lacking = [name for name in group.layer_names if name not in mixed.kv_cache_specs]
    return Evidence(bool(lacking), f"a group's layers that have no spec: {lacking}")


PATCH = Patch(
    id="shared-layer-specs",
    family=Family.KV_CACHE_UTILS,
    kind=Kind.WRAP,
    targets={"vllm.v1.worker.utils:add_kv_sharing_layers_to_kv_cache_groups": _add_their_specs},
    versions=">=0.34.0,<0.35.0",
    reason=(
        "Gemma 4 dies at start-up with a KeyError under --disable-hybrid-kv-cache-manager. Its one "
        "cache group then has a spec for each layer, but none for those that share another's cache."
    ),
    remove_when="Support for vLLM 0.34 ends.",
    upstream=Upstream(UpstreamState.FIXED, "vLLM 0.35 gives such a layer its target's spec."),
    probe=_probe,
    relies_on=("vllm.v1.kv_cache_interface:UniformTypeKVCacheSpecs.kv_cache_specs",),
    indispensable=False,
)
