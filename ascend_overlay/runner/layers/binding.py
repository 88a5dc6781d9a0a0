"""Finds which kernels a loaded model needs, and refuses a layer that none of ours would serve."""

from dataclasses import replace
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from ascend_overlay.devices.shapes import ModelShape
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.attention.base import OverlayBackend


def survey(model: nn.Module, sizes: ModelShape) -> ModelShape:
    """Our layers give their sizes by `kernel_shapes`, as fields of ModelShape."""
    found: dict[str, Any] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, AttentionLayerBase) and not _is_ours(layer):
            raise OverlayError(
                f"Layer {name} is a {type(layer).__name__}, which is not supported yet. "
                "Serve another model."
            )
        for part in layer, getattr(layer, "impl", None), getattr(layer, "quant_method", None):
            for kind, shape in getattr(part, "kernel_shapes", dict)().items():
                if isinstance(shape, frozenset):
                    found[kind] = found.get(kind, shape) | shape
                elif found.setdefault(kind, shape) != shape:
                    raise OverlayError(
                        f"Layer {name} has {kind} {shape} and an earlier one {found[kind]}. Layers "
                        "of one kind in several sizes are not supported yet. Serve another model."
                    )
    return replace(replace(sizes, paged=False), **found)


def _is_ours(layer: Any) -> bool:
    return issubclass(layer.get_attn_backend(), OverlayBackend)
