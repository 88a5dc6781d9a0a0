"""Computes the digests of prompts and models that peers compare, and that pool keys contain."""

import hashlib
import json
import os
import struct
from collections.abc import Collection, Iterator
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import torch

from ascend_overlay.connectors.model_files import find_weights, loaded_files, require_folder
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request


class PrefixHashes:
    """Hashes a request's prefixes on demand, at each multiple of `unit` tokens.

    vLLM's own block hashes vary with its release and its flags. `unit` changes no digest.
    """

    def __init__(self, request: "Request", unit: int, with_mm_features: bool = True) -> None:
        self._request, self._unit = request, unit
        self._mm_features = request.mm_features if with_mm_features else ()
        self._tokens = hashlib.sha256()
        self._embeds = hashlib.sha256()
        self._known: list[str] = []

    def __getitem__(self, length: int) -> str:
        request, unit = self._request, self._unit
        for start in range(len(self._known) * unit, length, unit):
            self._tokens.update(np.array(request.all_token_ids[start : start + unit], "<u4").data)
            if request.prompt_embeds is not None and start < len(request.prompt_embeds):
                rows = request.prompt_embeds[start : start + unit]
                self._embeds.update(rows.contiguous().view(torch.uint8).numpy().data)
            mm_items = [
                [item.identifier, item.mm_position.offset, item.mm_position.length]
                for item in self._mm_features
                if item.mm_position.offset < start + unit
            ]
            # The engine has put the digest of the adapter's content in the place of its path.
            lora = request.lora_request and request.lora_request.lora_path
            embeds = [] if request.prompt_embeds is None else [self._embeds.hexdigest()]
            whole = json.dumps(
                [self._tokens.hexdigest(), request.cache_salt or None, lora, mm_items, *embeds]
            )
            self._known.append(hashlib.sha256(whole.encode()).hexdigest())
        return self._known[length // unit - 1]

    def with_lookahead(self, length: int, count: int) -> str:
        """Return the hash with the `count` next tokens, on which a draft's K and V may depend."""
        following = self._request.all_token_ids[length : length + count]
        return ":".join(map(str, [self[length], *following]))


_WINDOWS, _WINDOW_BYTES = 4, 1024  # of each tensor
_OPAQUE_WINDOWS = 4096  # of a file whose tensors cannot be told apart without running it
_MAX_HEADER_BYTES = 100 * 2**20  # as safetensors has it
_ORIGIN_FIELDS = ("_name_or_path", "name_or_path", "transformers_version")


def identify_model(config: "VllmConfig") -> str:
    """Return a digest of the model's config and of a sample of each weight, but not of its name."""
    model = config.model_config
    # These names are hashed into format 1 of the pool's keys.
    settings = {
        "overrides": model.hf_overrides,
        "pictures": getattr(model.multimodal_config, "mm_processor_kwargs", None),
    }
    if "longrope" in str(getattr(model.hf_text_config, "rope_parameters", "")):
        settings["length"] = model.max_model_len  # which picks its factors
    if config.load_config.load_format == "dummy":
        settings["random"] = model.seed
    if callable(model.hf_overrides):
        settings["overrides"] = _without_origin(model.hf_config.to_dict())
    weights, descriptions = find_weights(config)
    described = require_folder(model.hf_config_path or model.model, model.revision)
    settings = {name: value for name, value in settings.items() if value}
    loaded = loaded_files(config, weights) or ()
    return identify_folder(weights, settings, described, descriptions, loaded)


def identify_draft(config: "VllmConfig") -> str:
    """Return a digest of the method, and of the draft's files unless they are the target's."""
    speculation, own = config.speculative_config, copy(config)
    draft = own.model_config = speculation.draft_model_config
    if draft.model == config.model_config.model:
        return str(speculation.method)
    own.load_config = speculation.draft_load_config or config.load_config
    settings = {"method": speculation.method}
    if own.load_config.load_format == "dummy":
        settings["random"] = draft.seed
    weights, descriptions = find_weights(own)
    described = require_folder(draft.model, draft.revision)
    loaded = loaded_files(own, weights) or ()
    return identify_folder(weights, settings, described, descriptions, loaded)


def identify_folder(
    folder: Path,
    settings: dict[str, Any],
    config_folder: Path,
    description_folder: Path | None = None,
    loaded: Collection[Path] = (),
) -> str:
    """Gives the digest. `loaded` is the weight files that vLLM reads, where they are known."""
    # Format 1 of the pool's keys samples these, whether or not vLLM loads them.
    at_top = [*folder.glob("*.safetensors")] or [*folder.glob("*.bin"), *folder.glob("*.pt")]
    if at_top and loaded:
        _warn_of_differences(folder, set(at_top), set(loaded))
    descriptions = sorted((description_folder or folder).glob("quant_model_description*.json"))
    files = [config_folder / "config.json", *descriptions]
    texts = [_without_origin(json.loads(file.read_bytes())) for file in files if file.exists()]
    samples = sorted(sample for path in at_top or loaded for sample in _samples(path))
    if not samples and "random" not in settings:
        raise OverlayError(
            f"A KV connector identifies the model by its weights, and {folder} holds none. Serve "
            "a folder or a hub repository that has safetensors or .bin files."
        )
    whole = json.dumps([texts, settings, samples], sort_keys=True, default=str)
    return hashlib.sha256(whole.encode()).hexdigest()[:32]


def _warn_of_differences(folder: Path, sampled: set[Path], loaded: set[Path]) -> None:
    def names(files: set[Path]) -> str:
        return ", ".join(sorted(os.path.relpath(file, folder) for file in files))

    if spare := sampled - loaded:
        logger.warning(
            "The model's identity includes %s, which vLLM does not load. This server shares no KV "
            "cache with one whose copy differs in that. Give all servers the same files, or move "
            "those out of %s.",
            names(spare),
            folder,
        )
    if missed := loaded - sampled:
        logger.warning(
            "The model's identity leaves out %s, which vLLM loads. A model that differs only there "
            "would be taken for this one, and give wrong text. Keep in %s only the weights that "
            "are loaded, and shards either all at its top or all in subfolders.",
            names(missed),
            folder,
        )


def _without_origin(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_origin(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _ORIGIN_FIELDS
    }


def _samples(path: Path) -> Iterator[tuple[str, str]]:
    with path.open("rb") as file:
        if path.suffix != ".safetensors":
            yield path.name, _sample(file, 0, path.stat().st_size, _OPAQUE_WINDOWS)
            return
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, stop = (8 + length + offset for offset in entry["data_offsets"])
            label = f"{name} {entry['dtype']} {entry['shape']}"
            yield label, _sample(file, start, stop, _WINDOWS)


def _sample(file: BinaryIO, start: int, stop: int, windows: int) -> str:
    """Hash evenly spaced windows of a byte range, which include its first and last byte."""
    if stop - start <= windows * _WINDOW_BYTES:
        parts = [os.pread(file.fileno(), stop - start, start)]
    else:
        room = stop - start - _WINDOW_BYTES
        places = (start + room * n // (windows - 1) for n in range(windows))
        parts = [os.pread(file.fileno(), _WINDOW_BYTES, place) for place in places]
    return hashlib.sha256(b"".join(parts)).hexdigest()
