"""Lets a norm round its result to int8 itself, where only one quantized linear layer reads it.

vLLM finds such pairs in a compiler pass. Here they are named, in decoder layers whose code is
known. The norm then returns a `QuantizedInput`, which is no tensor. Any use of it but by that
linear layer raises, so a change in a model's code cannot give wrong text.
"""

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.quantized_norm import (
    DYNAMIC_QUANT_NORM,
    STATIC_QUANT_NORM,
    NormWeights,
    QuantNorm,
    QuantNormShape,
)
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.weights.float_tensors import smoothing_bias
from ascend_overlay.weights.linear import QuantizedInput, QuantizedLinear
from ascend_overlay.weights.quant_weight import PreparedWeight

# vLLM's classes, and those of transformers.
_FAMILIES = (
    "DeepseekV2",
    "Llama",
    "Ministral",
    "Mistral",
    "Qwen2",
    "Qwen2Moe",
    "Qwen3",
    "Qwen3Moe",
)
_LAYERS = {f"{name}DecoderLayer" for name in _FAMILIES}
# A norm, the block after it, and the block's one reader of its input. MLA and a mixture of
# experts have several readers, and no child of these names.
_PAIRS = (
    ("input_layernorm", "self_attn", "qkv_proj"),
    ("post_attention_layernorm", "mlp", "gate_up_proj"),
)
_OPS = {
    Scheme.STATIC: STATIC_QUANT_NORM,
    Scheme.DYNAMIC: DYNAMIC_QUANT_NORM,
    Scheme.INT4: DYNAMIC_QUANT_NORM,
}


class _NormQuantizer(nn.Module, KernelUser):
    """Takes the place of a norm's `forward`. It is the norm's child, so that it gets a kernel."""

    def __init__(self, norm: RMSNorm, reader: PreparedWeight) -> None:
        super().__init__()
        self._unfused, self._scheme = norm.forward, reader.scheme
        self._input_shape = reader.input_shape
        self._input_range = reader.matrix.input_scale, reader.matrix.input_offset
        self._weights = NormWeights(
            norm.weight.data, smoothing_bias(norm), norm.variance_epsilon, input_range=None
        )
        self._fused: QuantNorm | None = None

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        weights, op = self._weights, _OPS[self._scheme]
        shape = QuantNormShape(*self._input_shape, has_bias=weights.bias is not None)
        if op is STATIC_QUANT_NORM:
            scale, offset = self._input_range
            assert scale is not None
            assert offset is not None
            # With bfloat16 inputs the operator takes its range in bfloat16, which must not move it.
            limits = torch.cat((scale.cpu(), offset.cpu()))
            if shape.dtype == torch.bfloat16 and (limits.bfloat16() != limits).any():
                return
            weights = weights._replace(input_range=QuantParams(scale, offset))
        if resolver.device.uses(op, shape):
            self._fused = resolver.resolve(op, shape)(weights)

    def normalize(
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor | QuantizedInput, Tensor]:
        if residual is None:  # in the first layer
            return self._unfused(x)
        if self._fused is None:
            return self._unfused(x, residual)
        rows, total = self._fused(x.flatten(0, -2), residual.flatten(0, -2))
        return QuantizedInput(rows, x.shape), total.view(x.shape)


def fuse_norms_with_quantization(model: nn.Module) -> None:
    """Pair each such norm with its linear layer. Whether they fuse is decided with the kernels."""
    for layer in [each for each in model.modules() if type(each).__name__ in _LAYERS]:
        for norm_name, block_name, reader_name in _PAIRS:
            norm, block = getattr(layer, norm_name), getattr(layer, block_name)
            method = getattr(getattr(block, reader_name, None), "quant_method", None)
            if not (isinstance(norm, RMSNorm) and isinstance(method, QuantizedLinear)):
                continue
            (reader,) = method.matrices()
            if reader.scheme in _OPS:
                norm.quantizer = _NormQuantizer(norm, reader)
                norm.forward = norm.quantizer.normalize
