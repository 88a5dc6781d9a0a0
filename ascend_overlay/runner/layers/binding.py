"""Gives each layer of a loaded model its kernels, and refuses a layer that none would serve."""

from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.attention.base import OverlayBackend


def bind_layers(model: nn.Module, resolver: Resolver) -> None:
    """Bind every layer's kernels, or raise OverlayError if a layer's backend is not ours."""
    for name, layer in model.named_modules():
        if isinstance(layer, AttentionLayerBase) and not _has_our_backend(layer):
            raise OverlayError(
                f"Layer {name} is a {type(layer).__name__}, which is not supported yet. "
                "Serve another model."
            )
    bind_kernel_users(model, resolver)


def bind_kernel_users(model: nn.Module, resolver: Resolver) -> None:
    """Let each layer resolve its operators, and lay its weights out for them.

    It goes one layer at a time, so that no more than one weight is ever held twice.
    """
    # Our own layers go first, as one may take the weights of others before those are laid out.
    for layer in sorted(model.modules(), key=lambda each: not isinstance(each, KernelUser)):
        if isinstance(layer, QuantizeMethodBase):  # some are modules too, and their layer's child
            continue
        # vLLM's layers leave their work to one of these two.
        for part in layer, getattr(layer, "impl", None), getattr(layer, "quant_method", None):
            if isinstance(part, KernelUser):
                part.bind_kernels(layer, resolver)


def _has_our_backend(layer: AttentionLayerBase) -> bool:
    return issubclass(layer.get_attn_backend(), OverlayBackend)
