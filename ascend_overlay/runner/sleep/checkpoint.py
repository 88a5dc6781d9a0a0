"""Names the files that weights come from, and checks that they are of the served model."""

import json
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vllm.config import VllmConfig, replace
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from ascend_overlay.errors import OverlayError

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")
# Fields of config.json that a trainer rewrites, and that no forward pass reads.
_UNREAD = """
    _name_or_path transformers_version use_cache dtype torch_dtype auto_map
    bos_token_id eos_token_id pad_token_id
"""


@dataclass(frozen=True)
class Checkpoint:
    """Is a folder or a hub repository, as it was at one time."""

    config: VllmConfig  # the served one, with this as its model
    stamp: tuple[tuple[str, int, int], ...]  # each weight file's name, size and time, in a folder
    texts: dict[str, bytes]  # a folder's config.json and ModelSlim descriptions

    @classmethod
    def of(cls, config: VllmConfig) -> Self:
        """Return the files that a config names, as they are now."""
        folder = Path(config.model_config.model)
        texts = *folder.glob("config.json"), *folder.glob("quant_model_description*.json")
        return cls(config, _stamp(folder), {x.name: x.read_bytes() for x in texts})

    def at(self, path: str | None) -> Self:
        """Return the files that are at `path` now, or here if it is None."""
        config = copy(self.config)
        model = config.model_config = copy(config.model_config)
        if path is not None:
            if not isinstance(path, str | Path) or not str(path):
                raise OverlayError(f"weights_path must name a checkpoint, and is {path!r}")
            model.model, model.model_weights, model.revision = str(path), "", None
        if config.load_config.load_format == "dummy":  # as trainers start their servers
            config.load_config = replace(config.load_config, load_format="auto")
        return self.of(config)

    @property
    def name(self) -> str:
        return str(self.config.model_config.model)

    def has_changed(self) -> bool:
        return self.stamp != _stamp(Path(self.name))

    def require_same_model(self, served: "Checkpoint") -> None:
        """Raise if the settings differ, with which fitting tensors would give wrong text."""
        ours, theirs = self._settings(), served._settings()
        if not (ours and theirs) or self.config.model_config.hf_config_path:
            return
        names = sorted(ours.keys() | theirs.keys())
        if differing := [name for name in names if ours.get(name) != theirs.get(name)]:
            raise OverlayError(
                f"{self.name} differs from the served model in {', '.join(differing)}. Only "
                "weights can be reloaded, so start a server for it"
            )

    def _settings(self) -> dict[str, Any]:
        model = self.config.model_config
        texts = {name: json.loads(text) for name, text in self.texts.items()}
        stored = texts.pop("config.json", None)
        if stored is None and not Path(self.name).is_dir():
            stored = get_hf_file_to_dict("config.json", self.name, model.revision)
        if stored is None:
            return {}
        # Through its class, as releases of transformers write the same settings differently.
        kind = type(model.hf_config)
        return _flattened(kind.from_dict(stored).to_dict()) | texts


def _stamp(folder: Path) -> tuple[tuple[str, int, int], ...]:
    files = sorted(x for x in (*folder.glob("*"), *folder.glob("*/*")) if _is_weight_file(x))
    return tuple(
        (str(x.relative_to(folder)), x.stat().st_size, x.stat().st_mtime_ns) for x in files
    )


def _is_weight_file(path: Path) -> bool:
    return path.suffix in _WEIGHT_SUFFIXES and path.is_file()


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}.")
        elif name not in _UNREAD.split():
            flat[f"{prefix}{name}"] = value
    return flat
