"""Reads vLLM's cache descriptions, whose classes differ between the supported releases."""

from typing import Any


def spec_of(layer: Any) -> Any:
    """Return a layer's cache spec. From 0.35 it comes wrapped, with its manager's settings."""
    return getattr(layer, "spec", layer)


def specs_of(group: Any) -> dict[str, Any]:
    """Return a group's cache specs by layer name, for the layers that this worker holds."""
    if hasattr(group, "kv_cache_specs"):  # from 0.35
        return dict(group.kv_cache_specs)
    each = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: each.get(name, group.kv_cache_spec) for name in group.layer_names}


def is_cacheable(group: Any) -> bool:
    return bool(getattr(group, "kv_cache_spec", group).prefix_cacheable)


def describe_cache(specs: Any, managers: Any, window: int | None, **fields: Any) -> Any:
    """Return what a layer says of its cache, given vLLM's modules of specs and of managers."""
    if hasattr(specs, "KVCacheLayerConfig"):  # from 0.35
        spec = specs.AttentionSpec(**fields)
        if window:
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
        return managers.FullAttentionManager.layer_config(spec)
    if window:
        return specs.SlidingWindowSpec(sliding_window=window, **fields)
    return specs.FullAttentionSpec(**fields)
