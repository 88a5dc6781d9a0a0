"""Finds a quantized checkpoint, in a folder or in a hub repository."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ascend_overlay.weights.description import FILE_NAMES, holds_labels


def is_export(model: str, revision: str | None, settings: Mapping[str, Any] | None) -> bool:
    """Tells whether ModelSlim made the model. `settings` is its `quantization_config`."""
    from vllm.transformers_utils.repo_utils import file_or_path_exists

    return holds_labels(settings) or any(
        file_or_path_exists(model, name, revision) for name in FILE_NAMES
    )


def weights_folder(model: str, revision: str | None, cache: str | None) -> Path:
    """Return the model's local folder, after downloading its weights."""
    return folder_of(model, revision, ["*.safetensors", "*.safetensors.index.json"], cache)


def folder_of(
    model: str, revision: str | None, patterns: list[str], cache: str | None = None
) -> Path:
    """Return the model's local folder, after downloading the files that match `patterns`."""
    from huggingface_hub import constants
    from vllm.model_executor.model_loader.weight_utils import (
        get_lock,
        maybe_download_from_modelscope,
    )
    from vllm.transformers_utils.repo_utils import hf_api

    model = maybe_download_from_modelscope(model, revision, cache, allow_patterns=patterns) or model
    if Path(model).is_dir():
        return Path(model)
    wanted = {"revision": revision, "allow_patterns": patterns, "cache_dir": cache}
    with get_lock(model, cache):
        return Path(
            hf_api().snapshot_download(model, local_files_only=constants.HF_HUB_OFFLINE, **wanted)
        )
