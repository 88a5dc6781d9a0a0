"""Fits an EAGLE-3 head to an export whose hidden states QuaRot has rotated.

The head was trained on the states and embeddings of the float model. With the rotation Q, the
export has x Q in the place of each x.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ascend_overlay.errors import OverlayError
from ascend_overlay.weights.tensor_files import AGAIN, FLOATS, TensorFiles, find_files

_ROTATION = "global_rotation"
_ROWS_AT_ONCE = 8192  # of the embedding, in float32


def read_rotation(folder: Path, description_file: str, hidden_size: int) -> Tensor | None:
    """Return the rotation in float32, or None if the export's description names none."""
    entry = json.loads(Path(description_file).read_bytes())
    for key in "optional", "quarot", "rotation_map", _ROTATION:
        if not isinstance(entry, dict) or (entry := entry.get(key)) is None:
            return None
    if not isinstance(entry, str) or Path(entry).is_absolute() or ".." in Path(entry).parts:
        raise OverlayError(f"{description_file}: {_ROTATION} must name a file in {folder}. {AGAIN}")
    return TensorFiles([folder / entry]).take(_ROTATION, [hidden_size] * 2, dtypes=FLOATS).float()


def refuse_adapters(folder: Path, description_file: str, hidden_size: int) -> None:
    """Refuse --enable-lora if the export is rotated, as an adapter reads the plain states."""
    if read_rotation(folder, description_file, hidden_size) is not None:
        raise OverlayError(
            f"QuaRot has rotated the hidden states of {folder}, so no LoRA adapter fits them. "
            "Start without --enable-lora, or merge the adapter before quantizing."
        )


def fit_to_rotation(draft: Any, rotation: Tensor, folder: Path) -> None:
    """Let a loaded head take rotated states, and give it the embedding as it was before."""
    inner = draft.model
    has_plain_input = getattr(inner, "use_aux_hidden_state", False) and not any(
        getattr(inner, norm, True) for norm in ("input_norm", "fc_norm")
    )
    if not (has_plain_input and draft.has_own_lm_head):
        raise OverlayError(
            f"QuaRot has rotated the hidden states of {folder}, and a {type(draft).__name__} "
            "cannot be fitted to that. Use mtp, draft_model, or an EAGLE-3 head with no norm "
            "before its first layer."
        )
    weight = inner.fc.weight.data
    by_layer = weight.cpu().float().unflatten(1, (-1, len(rotation)))
    weight.copy_((by_layer @ rotation).flatten(1).to(weight.dtype))
    if not draft.has_own_embed_tokens:
        rotated = TensorFiles(find_files(folder)).take("model.embed_tokens.weight", dtypes=FLOATS)
        parts = (rows.float() @ rotation.T for rows in rotated.split(_ROWS_AT_ONCE))
        embedding = torch.cat([part.to(weight.dtype) for part in parts])
        inner.embed_tokens.weight_loader(inner.embed_tokens.weight, embedding)
        draft.has_own_embed_tokens = True
