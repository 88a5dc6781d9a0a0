"""Gives each layer of a loaded model its kernels."""

from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ascend_overlay.devices.op import KernelUser, Resolver


def bind_layers(model: nn.Module, resolver: Resolver) -> None:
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
