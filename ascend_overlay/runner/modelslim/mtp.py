"""Presents an MTP draft under the names that a ModelSlim export gives its tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PretrainedConfig

from ascend_overlay.devices.selection import current_device
from ascend_overlay.errors import OverlayError
from ascend_overlay.weights.deepseek_v4_names import MTP_LAYER
from ascend_overlay.weights.names import TIED_HEAD, layer_number
from ascend_overlay.weights.tensor_files import FLOATS, TensorFiles

_ROTATION = "rot.weight"
_STATE_NORMS = (".hnorm", ".pre_fc_norm_hidden")  # the first layer to read the target's states


def is_mtp_name(name: str, target: PretrainedConfig) -> bool:
    """Report whether a tensor or a layer is the draft's. Most follow the target's last layer."""
    first = target.num_hidden_layers
    numbers = range(first, first + (getattr(target, "num_nextn_predict_layers", 0) or 0))
    return name.startswith(("mtp.", "rot.")) or layer_number(name) in numbers


def as_stored(draft: Any, files: TensorFiles, hidden_size: int) -> nn.Module:
    """Return the draft's layers, in a module that names them as the files do and loads them.

    `files.left` must hold only the draft's tensors. An embedding or a head that it does not have
    for itself is left to vLLM, which gives it the target's.
    """
    if not files.left.keys() - {_ROTATION}:
        raise OverlayError(
            "The export has no MTP layer. Export the model with it, or use another method of "
            "--speculative-config."
        )
    if _ROTATION in files:  # which turns the target's states back, after QuaRot
        matrix = files.take(_ROTATION, [hidden_size] * 2, dtypes=FLOATS)
        matrix = matrix.to(torch.get_default_dtype(), copy=True).to(current_device().torch_device)
        for name, layer in draft.named_modules():
            if name.endswith(_STATE_NORMS):
                layer.register_forward_pre_hook(partial(_rotate, matrix))
    inner = draft.model
    if not hasattr(inner, "layers"):  # DeepSeek-V4's, which is the one layer
        _has_own(files, f"{MTP_LAYER}.embed_tokens", inner.embed_tokens)
        _has_own(files, f"{MTP_LAYER}.lm_head", draft.lm_head, TIED_HEAD)
        files.discard(name for name in files.left if not name.startswith(f"{MTP_LAYER}."))
        layer = nn.ModuleDict(dict(inner.named_children(), lm_head=draft.lm_head))
        stored = nn.ModuleDict({"mtp": nn.ModuleList([layer])})
    elif isinstance(inner.layers, nn.ModuleList):  # Qwen's
        draft.has_own_embed_tokens = _has_own(files, "mtp.embed_tokens", inner.embed_tokens)
        stored = nn.ModuleDict({"mtp": inner})
    else:
        layers = {}
        for number, layer in inner.layers.items():
            prefix, head = f"model.layers.{number}", layer.shared_head.head
            draft.has_own_lm_head = _has_own(files, f"{prefix}.shared_head.head", head, TIED_HEAD)
            layers[number] = nn.ModuleDict(dict(layer.named_children()))
        first = next(iter(layers))
        layers[first]["embed_tokens"] = inner.embed_tokens
        name = f"model.layers.{first}.embed_tokens"
        draft.has_own_embed_tokens = _has_own(files, name, inner.embed_tokens)
        files.discard([x for x in files.left if ".embed_tokens." in x and not x.startswith(name)])
        stored = nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleDict(layers)})})
    stored.load_weights = draft.load_weights
    return stored


def _has_own(
    files: TensorFiles, name: str, layer: Any, targets: str = "model.embed_tokens.weight"
) -> bool:
    """Report whether the files have weights for a layer that differ from the target's."""
    weight = f"{name}.weight"
    if weight in files:
        is_alike = targets in files and files.header(weight) == files.header(targets)
        if not (is_alike and files.read(weight).equal(files.read(targets))):
            return True
    files.discard([each for each in files.left if each.startswith(f"{name}.")])
    layer.weight.data.zero_()  # so that it does not count as missing
    return False


def _rotate(matrix: Tensor, norm: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return functional.linear(inputs[0], matrix)
