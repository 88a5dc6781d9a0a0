"""Reads a PEFT adapter's folder once, and keeps a private copy of what it read.

The folder may change or go at any time. An adapter that has left the host's cache is loaded again
from the copy, so a request keeps the weights under whose digest its blocks are cached.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import safetensors.torch
import torch
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.lora.peft_helper import PEFTHelper

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_Rank = Annotated[int, msgspec.Meta(gt=0)]


class _Scaling(msgspec.Struct):
    """Holds the settings that decide, with the weights, what an adapter computes."""

    r: _Rank
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None


class _Kind(msgspec.Struct):
    peft_type: Literal["LORA"] = "LORA"


class AdapterCopy:
    """Holds an adapter's settings, and its weights in a file that goes when the process does."""

    def __init__(self, folder: Path, config: LoRAConfig) -> None:
        try:
            settings = json.loads((folder / CONFIG).read_bytes())
            msgspec.convert(settings, _Kind)
            scaling = msgspec.convert(settings, _Scaling)
            self.settings = PEFTHelper.from_dict(settings)
            self.settings.validate_legal(config)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{CONFIG}: {error}") from error
        if not (found := [name for name in _WEIGHTS if (folder / name).is_file()]):
            raise ValueError(f"It has no {' or '.join(_WEIGHTS)}.")
        self._name = found[0]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        with (folder / self._name).open("rb") as source:
            shutil.copyfileobj(source, self._file)
        self._file.seek(0)
        # This is hashed into format 1 of the pool's keys.
        patterns = scaling.rank_pattern or {}, scaling.alpha_pattern or {}
        parts = [scaling.r, scaling.lora_alpha, scaling.use_rslora, *patterns]
        whole = json.dumps([hashlib.file_digest(self._file, "sha256").hexdigest(), *parts])
        self.digest = hashlib.sha256(whole.encode()).hexdigest()

    def tensors(self) -> dict[str, Tensor]:
        """Read the weights to the host. vLLM scales them in place, so each call gives new ones."""
        self._file.seek(0)
        try:
            if self._name.endswith(".safetensors"):
                return safetensors.torch.load(self._file.read())
            return dict(torch.load(self._file, map_location="cpu", weights_only=True))
        except Exception as error:  # each format has errors of its own
            raise ValueError(f"{self._name} is damaged: {error}") from error

    def close(self) -> None:
        self._file.close()
