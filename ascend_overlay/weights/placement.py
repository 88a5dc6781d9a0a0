"""Refuses a model that rearranges a weight while loading it, if that weight is quantized.

Quantized layers read their own tensors, and so bypass the model's `load_weights`. Falcon's, for
one, reorders the rows of `query_key_value`. So `load_weights` gets a tensor without data for each
such weight, which must reach its layer untouched.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import set_weight_attrs

from ascend_overlay.weights.linear import QuantizedLinear
from ascend_overlay.weights.tensor_files import TensorFiles


class _WithoutData(Tensor):
    """Stands for a weight. Pooling models copy the first that they get, which changes nothing."""

    def clone(self, *, memory_format: torch.memory_format | None = None) -> "_WithoutData":
        return self


class PlacementCheck:
    """Gives each loaded `QuantizedLinear` an empty `weight`, until `finish`."""

    def __init__(self, model: nn.Module) -> None:
        self._layers: list[nn.Module] = []
        self._awaited: dict[str, Tensor] = {}
        for layer in model.modules():
            if not isinstance(method := getattr(layer, "quant_method", None), QuantizedLinear):
                continue
            shapes = method.stored_shapes(layer)
            for name, shape in shapes.items():
                self._awaited[name] = torch.empty(shape, device="meta").as_subclass(_WithoutData)
            layer.weight = nn.Parameter(torch.empty(0, device="cpu"), requires_grad=False)
            loader = partial(self._receive, list(shapes))
            attributes = {"input_dim": 1, "output_dim": 0, "weight_loader": loader}
            set_weight_attrs(layer.weight, attributes)
            self._layers.append(layer)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors to load, by their normalized names."""
        yield from list(self._awaited.items())

    def finish(self, files: TensorFiles) -> None:
        """Raise a start-up error unless every tensor has arrived as it was sent."""
        for layer in self._layers:
            del layer.weight
        for name in self._awaited:
            fault = "is quantized, and vLLM's code for this model rearranges it while loading"
            files.refuse(name, fault, "Serve an unquantized checkpoint, or one in FP8.")

    def _receive(self, names: list[str], _: Tensor, found: Tensor, *shard: object) -> None:
        for name in names:
            sent = self._awaited.get(name)
            if sent is not None and _is_same_view(sent, found):
                del self._awaited[name]


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.shape, one.stride()) == (other.shape, other.stride())
    return is_alike and one.untyped_storage() is other.untyped_storage()
