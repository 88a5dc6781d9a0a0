"""A digest of the model, from its config and a sample of every weight, and never from its name."""

import hashlib
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ascend_overlay.errors import OverlayError

_WINDOWS, _WINDOW_BYTES = 4, 1024  # of each tensor
_OPAQUE_WINDOWS = 4096  # of a file whose tensors cannot be told apart without running it
_MAX_HEADER_BYTES = 100 * 2**20  # as safetensors has it
_SAYS_NOTHING = ("_name_or_path", "name_or_path", "transformers_version")


def identify_model(config: Any) -> str:
    model = config.model_config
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
    weights = _folder(model.model, model.revision, config.load_config.download_dir)
    described = _folder(model.hf_config_path or model.model, model.revision, None)
    return identify_folder(weights, {k: v for k, v in settings.items() if v}, described)


def identify_folder(folder: Path, settings: dict[str, Any], config_folder: Path) -> str:
    files = [config_folder / "config.json", *sorted(folder.glob("quant_model_description*.json"))]
    texts = [_without_origin(json.loads(file.read_bytes())) for file in files if file.exists()]
    samples = sorted(_samples(folder))
    if not samples and "random" not in settings:
        raise OverlayError(
            f"A KV connector identifies the model by its weights, and {folder} holds none. Serve "
            "a folder or a hub repository that has safetensors or .bin files."
        )
    whole = json.dumps([texts, settings, samples], sort_keys=True, default=str)
    return hashlib.sha256(whole.encode()).hexdigest()[:32]


def _without_origin(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_origin(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _SAYS_NOTHING
    }


def _folder(model: str, revision: str | None, cache: str | None) -> Path:
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
    from vllm.transformers_utils.repo_utils import hf_api

    model = maybe_download_from_modelscope(model, revision, cache, allow_patterns="*.json") or model
    if Path(model).is_dir():
        return Path(model)
    try:  # vLLM has just loaded it
        found = {"revision": revision, "cache_dir": cache, "local_files_only": True}
        return Path(hf_api().snapshot_download(model, allow_patterns="config.json", **found))
    except (OSError, ValueError) as error:
        raise OverlayError(
            f"A KV connector identifies the model by its files, and finds none for {model}. "
            "Download it to a folder, and serve that."
        ) from error


def _samples(folder: Path) -> Iterator[tuple[str, str]]:
    files = list(folder.glob("*.safetensors"))
    for path in files:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, stop = (8 + length + offset for offset in entry["data_offsets"])
                label = f"{name} {entry['dtype']} {entry['shape']}"
                yield label, _sample(file, start, stop, _WINDOWS)
    for path in () if files else (*folder.glob("*.bin"), *folder.glob("*.pt")):
        with path.open("rb") as file:
            yield path.name, _sample(file, 0, path.stat().st_size, _OPAQUE_WINDOWS)


def _sample(file: BinaryIO, start: int, stop: int, windows: int) -> str:
    """Evenly spaced, from the first byte to the last."""
    if stop - start <= windows * _WINDOW_BYTES:
        parts = [os.pread(file.fileno(), stop - start, start)]
    else:
        room = stop - start - _WINDOW_BYTES
        places = (start + room * n // (windows - 1) for n in range(windows))
        parts = [os.pread(file.fileno(), _WINDOW_BYTES, place) for place in places]
    return hashlib.sha256(b"".join(parts)).hexdigest()
