"""Fuses each residual sum of a Transformers-backend model with the norm that follows it.

Transformers writes `residual + block(x)`, and calls the norm a line or a layer later. So the block
returns an addend that does both when it is added, and the norm hands out that result. Any other use
of the addend raises, so a change in transformers cannot give wrong text.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm

_LAYERS = {f"{name}DecoderLayer" for name in ("Llama", "Ministral", "Mistral", "Qwen2", "Qwen3")}


class _NormAhead:
    """Takes the place of a norm's `forward`, and hands out a result that is already computed."""

    def __init__(self, norm: nn.Module) -> None:
        self._norm = norm.forward
        self._ready: tuple[Tensor, Tensor] | None = None
        norm.forward = self

    def add(self, addend: Tensor, residual: Tensor) -> Tensor:
        self._ready = self._norm(addend, residual)
        return self._ready[1]

    def __call__(self, x: Tensor) -> Tensor:
        ready, self._ready = self._ready, None
        return ready[0] if ready and ready[1] is x else self._norm(x)


class _Addend:
    """Takes the place of a block's result, and runs the fused sum and norm when it is added."""

    def __init__(self, value: Tensor, norm: _NormAhead) -> None:
        self._value = value
        self._norm = norm

    def __radd__(self, residual: Tensor) -> Tensor:
        return self._norm.add(self._value, residual)


def fuse_residuals(model: nn.Module) -> None:
    layers: list[Any] = [layer for layer in model.modules() if _is_known(layer)]
    for layer in layers:
        _add_in(layer.post_attention_layernorm, layer.self_attn)
    for layer, following in pairwise(layers):
        _add_in(following.input_layernorm, layer.mlp)


def _is_known(layer: nn.Module) -> bool:
    kind = type(layer)
    return (
        kind.__module__.startswith("transformers.")
        and kind.__name__ in _LAYERS
        and isinstance(layer.input_layernorm, RMSNorm)
        and isinstance(layer.post_attention_layernorm, RMSNorm)
    )


def _add_in(norm: nn.Module, block: nn.Module) -> None:
    ahead = _NormAhead(norm)
    original: Callable[..., Any] = block.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, tuple):  # attention gives its weights too
            return _Addend(result[0], ahead), *result[1:]
        return _Addend(result, ahead)

    block.forward = forward
