"""Holds one worker's weights on the host, in the plain layout, and loads new ones there.

New weights go into a model of their own on the host, so a load that fails has changed nothing.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.utils.torch_utils import set_default_torch_dtype

from ascend_overlay.errors import OverlayError

Pairs = Iterable[tuple[str, Tensor]]
_LISTED = 4


class HostWeights(NamedTuple):
    """Holds tensors by their names in the model's `state_dict`."""

    tensors: dict[str, Tensor]
    missing: list[str]  # parameters that are absent, or of which some part is still to come

    def describe_missing(self) -> str:
        more = len(self.missing) - _LISTED
        return ", ".join(self.missing[:_LISTED]) + (f" and {more} more" if more > 0 else "")

    def digest(self) -> str:
        """Return a hash of every byte."""
        whole = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            whole.update(name.encode())
            whole.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return whole.hexdigest()


class HostLoader(BaseModelLoader):
    """Builds a model on the device, as at start-up, from weights that the host holds."""

    def __init__(self, config: VllmConfig, weights: HostWeights) -> None:
        super().__init__(config.load_config)
        self._tensors = weights.tensors

    def download_model(self, model_config: ModelConfig) -> None:
        """Do nothing, as there are no files."""

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        tensors, self._tensors = self._tensors, {}  # vLLM keeps the loader as long as the model
        for name, target in model.state_dict().items():
            target.copy_(tensors[name])


def read_files(config: VllmConfig, ties: Mapping[str, str]) -> HostWeights:
    """Return the weights of the config's checkpoint, which must have them all."""
    loader = get_model_loader(config.load_config)
    found = _stage(config, lambda model: loader.load_weights(model, config.model_config), ties)
    if found.missing:
        raise OverlayError(
            f"{config.model_config.model} lacks {found.describe_missing()}, or has NaN there"
        )
    return found


def read_tensors(
    config: VllmConfig,
    pairs: Pairs,
    is_checkpoint_format: bool,
    old: HostWeights,
    ties: Mapping[str, str],
) -> HostWeights:
    """Return `old` with the given tensors in the place of theirs."""

    def load(model: Any) -> None:
        if is_checkpoint_format:
            model.load_weights(_checked(pairs, config.model_config.dtype))
            return
        own = model.state_dict()
        for name, tensor in _checked(pairs, config.model_config.dtype):
            if name not in own or own[name].shape != tensor.shape:
                raise OverlayError(f"this worker has no {name} of shape {list(tensor.shape)}")
            own[name].copy_(tensor)

    return _stage(config, load, ties, old.tensors)


def _checked(pairs: Pairs, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for pair in pairs:
        match pair:
            case (str() as name, Tensor() as tensor):
                tensor = tensor.detach().cpu()
            case _:
                raise OverlayError("weights_iterator must give pairs of a name and a tensor")
        if tensor.is_floating_point() and not tensor.to(dtype).isfinite().all():
            raise OverlayError(f"{name} is not finite in {dtype}")
        yield name, tensor


@torch.no_grad()
def _stage(
    config: VllmConfig,
    load: Callable[[nn.Module], None],
    ties: Mapping[str, str],
    old: Mapping[str, Tensor] = {},
) -> HostWeights:
    """Run `load` on a model whose parameters are marked, and see which marks are left.

    vLLM's own record of what was loaded counts a fused matrix as whole once any part has come.
    """
    config = _on_the_host(config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        model = _build(config)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, tensor in model.state_dict().items():
            if name in parameters:
                tensor.fill_(_mark(tensor))
            elif name in old:
                tensor.copy_(old[name])
        load(model)
    tensors, missing = {name: x.cpu() for name, x in model.state_dict().items()}, []
    for name in parameters:
        tensor = tensors[name]
        # vLLM ties a head only after loading, if the first checkpoint held a copy of it.
        if ties.get(name, name) != name and _is_marked(tensor).all():
            tensors[name] = tensors[ties[name]]
        elif name in old:
            torch.where(_is_marked(tensor), old[name], tensor, out=tensor)
        if _is_marked(tensors[name]).any():
            missing.append(name)
    return HostWeights(tensors, missing)


def _mark(tensor: Tensor) -> float:
    return torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max


def _is_marked(tensor: Tensor) -> Tensor:
    return tensor.isnan() if tensor.is_floating_point() else tensor == _mark(tensor)


def _on_the_host(config: VllmConfig) -> VllmConfig:
    """Return a copy for a second model, whose layers must not be listed beside the first's."""
    config = copy(config)
    compilation = config.compilation_config = copy(config.compilation_config)
    compilation.static_forward_context, compilation.static_all_moe_layers = {}, []
    config.device_config = copy(config.device_config)
    config.device_config.device = torch.device("cpu")
    return config


def _build(config: VllmConfig) -> nn.Module:
    _ROPE_DICT.clear()  # through which the two models would share tables
    try:
        with torch.device("cpu"):
            return loading.initialize_model(config).cpu()
    finally:
        _ROPE_DICT.clear()
