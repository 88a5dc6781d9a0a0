"""Gives a model's weights as vLLM's loaders know them, whatever layout the device holds."""

from collections.abc import Collection, Iterator
from functools import cache

from torch import Tensor, nn

from ascend_overlay.runner.layers.fused_moe import DeviceExperts
from ascend_overlay.runner.layers.mla_weights import MovedWeight
from ascend_overlay.weights.names import STACKED

_DERIVED = ("W_UK_T", "W_UV")  # MLA makes these after loading, so no loader has a place for them


class PlainWeights:
    """Stands in for the model where vLLM only reads its tensors, and gives them on the host.

    It must be made before the weights are laid out, which unties a head from the embedding.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        first_names: dict[int, str] = {}
        self.ties = {  # each name, with the first that its tensor has
            name: first_names.setdefault(id(tensor), name)
            for name, tensor in model.state_dict(keep_vars=True).items()
            if name.rpartition(".")[2] not in _DERIVED
        }
        named = model.named_parameters(remove_duplicate=False)
        self.parameter_names = [name for name, _ in named if name in self.ties]

    def state_dict(self, leave_out: Collection[str] = ()) -> dict[str, Tensor]:
        """Returns every tensor. Tied names share one, as vLLM saves and expects only one name."""
        read = cache(self._read)
        return {name: read(first) for name, first in self.ties.items() if name not in leave_out}

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return ((x, self._read(x)) for x in self.parameter_names if self.ties[x] == x)

    def _read(self, name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        layer = self._model.get_submodule(path)
        method = getattr(layer, "quant_method", None)
        if leaf == "weight" and isinstance(method, MovedWeight):
            return method.restore().contiguous()
        held = getattr(layer, leaf).detach()
        plain = held.to_dense() if held.is_mkldnn else held.cpu()  # a copy from a card undoes NZ
        if leaf in STACKED and isinstance(method, DeviceExperts):
            plain = method.kernel.restore(plain)
        return plain.contiguous()
