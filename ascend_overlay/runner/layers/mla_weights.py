"""Moves the matrices of MLA's linear layers to the layouts of its kernels, and keeps one copy."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.mla import PrologKernel, UpProjections
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.errors import OverlayError
from ascend_overlay.weights.linear import QuantizedLinear


class MovedWeight(UnquantizedLinearMethod):
    """Serves a linear layer whose matrix the MLA layer holds."""

    def __init__(
        self, restore: Callable[[], Tensor], multiply: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        self.restore = restore  # gives a matrix of floats as it was loaded, on the host
        self._multiply = multiply

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._multiply is None:
            raise OverlayError(f"Layer {layer.prefix} is a part of MLA, and cannot run alone.")
        return self._multiply(x)

    def install(self, layer: LinearBase) -> None:
        """Make this the layer's method, and free the layer's own matrix."""
        layer.quant_method = self
        if hasattr(layer, "weight"):
            layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)


def take_up_projections(attention: MLAAttention, contiguous: bool) -> UpProjections:
    """Take `kv_b_proj` from vLLM's inner MLA layer, which has made strided views of its halves."""
    for half in attention.W_UK_T, attention.W_UV:
        if contiguous:
            half.data = half.data.contiguous()
    up = UpProjections(attention.W_UK_T.data, attention.W_UV.data)

    def restore() -> Tensor:
        return torch.cat((up.key.cpu(), up.value.cpu().mT), 1).flatten(0, 1)

    MovedWeight(restore).install(attention.kv_b_proj)
    return up


def plain_matrix(layer: LinearBase) -> QuantWeight | None:
    """Return the matrix of a layer that has no kernel yet, if a prolog can take it."""
    method = layer.quant_method
    if layer.bias is not None:
        return None
    if isinstance(method, UnquantizedLinearMethod):
        return QuantWeight(layer.weight.data, torch.ones(0, device="cpu"))
    if not isinstance(method, QuantizedLinear):
        return None
    (held,) = method.matrices()
    return held.matrix if held.scheme is Scheme.DYNAMIC else None


def take_for_prolog(
    layer: LinearBase, kernel: PrologKernel, rows: Sequence[int]
) -> list[QuantWeight]:
    """Cut a layer's matrix into parts of so many rows, and lay each out for the prolog."""
    whole = plain_matrix(layer)
    assert whole is not None
    scales = whole.scale.split(rows) if len(whole.scale) else [whole.scale] * len(rows)
    # Cloned, as a kernel that needs no other layout would keep a view of the whole.
    pairs = zip(whole.weight.split(rows), scales, strict=True)
    parts = [kernel.prepack(QuantWeight(x.clone(), scale.clone())) for x, scale in pairs]

    def multiply(x: Tensor) -> Tensor:
        results = [kernel.linear(x, part) for part in parts]
        return results[0] if len(parts) == 1 else torch.cat(results, -1)

    MovedWeight(lambda: torch.cat([x.weight.cpu() for x in parts]), multiply).install(layer)
    return parts
