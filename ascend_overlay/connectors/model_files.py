"""Finds the files of the model that vLLM has just loaded.

vLLM's loaders are imported late, as the front end imports this module and loads no model.
"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vllm import envs

from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def find_folder(
    model: str, revision: str | None, cache: str | None = None, needs_config: bool = True
) -> Path | None:
    """Gives a local model's folder, or a hub model's snapshot in `cache`, if it is there."""
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
    from vllm.transformers_utils.repo_utils import hf_api

    model = maybe_download_from_modelscope(model, revision, cache, allow_patterns="*.json") or model
    if Path(model).is_dir():
        return Path(model)
    # The hub's client refuses a snapshot that lacks a file which is asked for.
    wanted = {"allow_patterns": "config.json"} if needs_config else {"ignore_patterns": "*"}
    with suppress(OSError, ValueError):
        return Path(
            hf_api().snapshot_download(
                model, revision=revision, cache_dir=cache, local_files_only=True, **wanted
            )
        )
    return None


def require_folder(model: str, revision: str | None) -> Path:
    """Gives the folder with the model's JSON files, which --download-dir does not move."""
    if folder := find_folder(model, revision):
        return folder
    raise OverlayError(
        f"A KV connector identifies the model by its files, and finds none for {model}. "
        "Download it to a folder, and serve that."
    )


def find_weights(config: "VllmConfig") -> tuple[Path, Path]:
    """Gives the folder of the weights, and the one where a ModelSlim description would be."""
    model, revision = config.model_config.model, config.model_config.revision
    cache = config.load_config.download_dir
    whole = find_folder(model, revision, cache)
    # vLLM's own loader does not pass --download-dir on to ModelScope.
    if whole and not (envs.VLLM_USE_MODELSCOPE and loaded_files(config, whole) == []):
        return whole, whole
    default = require_folder(model, revision)
    weights = None if whole else find_folder(model, revision, cache, needs_config=False)
    return weights or default, default


def loaded_files(config: "VllmConfig", folder: Path) -> list[Path] | None:
    """Lists the weight files that the loader reads there, or gives None if that is not known."""
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    if config.load_config.load_format == "sharded_state":
        return list(folder.glob("model-rank-*-part-*.safetensors")) or None
    loader = get_model_loader(config.load_config)
    if hasattr(loader, "weight_files"):  # ours, for ModelSlim exports
        return loader.weight_files(folder)
    if not isinstance(loader, DefaultModelLoader):
        return None
    try:
        _, files, *_ = DefaultModelLoader._prepare_weights(
            loader, str(folder), None, None, True, None
        )
    except (OSError, RuntimeError):  # that it finds none, or not all
        return []
    return [Path(file) for file in files]
