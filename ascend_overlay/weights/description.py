"""Reads ModelSlim's description file, which says how each tensor was quantized."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.errors import OverlayError, nearest
from ascend_overlay.weights.formats.modelslim import ModelSlimFormat
from ascend_overlay.weights.names import normalize, normalizer_for, parts_of
from ascend_overlay.weights.quant_weight import MatrixFormat, WidenedFormat

METHOD = "ascend"  # as --quantization names it
# Either of these is read in preference to any other description beside it.
_PREFERRED = ("quant_model_description.json", "quant_model_description_w8a8sc.json")
# Older tools put the model's scheme in the file name. Unsupported schemes are listed too, so that
# the start-up error can name them.
_SUFFIXES = (
    *("w8a8", "w8a8s", "w8a8_dynamic", "w8a8_mix", "w8a16", "w4a8_dynamic"),
    *("w4a16", "nf4", "w8a8_timestep", "w4a4_flatquant_dynamic", "w16a16s", "w16a16sc"),
)
FILE_NAMES = (*_PREFERRED, *(f"quant_model_description_{suffix}.json" for suffix in _SUFFIXES))
FLOAT = "FLOAT"
COMPRESSED = "W8A8SC"
SCHEMES = {
    FLOAT: Scheme.FLOAT,
    "W8A8": Scheme.STATIC,
    "W8A8S": Scheme.STATIC,
    "W8A8_DYNAMIC": Scheme.DYNAMIC,
    "W8A8_MIX": Scheme.DYNAMIC,  # the more exact of its static and dynamic modes
    "W8A16": Scheme.WEIGHT_ONLY,
    "W4A8_DYNAMIC": Scheme.INT4,
}
_LABELS = (*SCHEMES, COMPRESSED, "C8", "FAQuant")
_MAX_BYTES = 256 * 2**20  # a model with a trillion parameters has about 20 MiB


@dataclass(frozen=True)
class Description:
    """Holds the quantization label of each tensor of a checkpoint, such as W8A8 or FLOAT."""

    file: str
    labels: dict[str, str]  # by normalized tensor name
    formats: Mapping[str, MatrixFormat]  # by label
    widened: Mapping[str, WidenedFormat] = field(default_factory=dict)  # by name; these are FLOAT
    has_dynamic_cache: bool = False  # it asks for a cache with a scale for each token

    @property
    def is_compressed(self) -> bool:
        return COMPRESSED in self.labels.values()

    def label_of(self, layer: str) -> str:
        """Return the label of a checkpoint layer's weight, or FLOAT if it is not listed."""
        return self.labels.get(f"{layer}.weight", FLOAT)

    def format_of(self, label: str) -> MatrixFormat:
        return ModelSlimFormat(Scheme.FLOAT) if label == FLOAT else self.formats[label]

    def sources(self, layer: str) -> dict[str, int | None]:
        """Return the checkpoint layers that make up one of vLLM's layers.

        Each maps to the number of output segments that it fills, or to None if it fills all.
        """
        layer = normalize(layer)
        if f"{layer}.weight" in self.labels or not (parts := parts_of(layer)):
            return {layer: None}
        return dict(parts)

    def shared_label(self, layers: list[str]) -> str:
        """Return the label of layers that vLLM fuses, or raise if their labels differ."""
        labels = {layer: self.label_of(layer) for layer in layers}
        # A layer that is not listed is missing from the checkpoint, which loading reports.
        listed = {label for layer, label in labels.items() if f"{layer}.weight" in self.labels}
        if len(listed) > 1:
            found = ", ".join(f"{layer}.weight is {label}" for layer, label in labels.items())
            raise OverlayError(
                f"{self.file}: {found}. vLLM fuses these layers, so export them with one scheme."
            )
        return listed.pop() if listed else FLOAT


def holds_labels(settings: Mapping[str, Any] | None) -> bool:
    """Tells whether the `quantization_config` of a config.json is itself a description."""
    entries = (settings or {}).items()
    return any(name.endswith(".weight") and isinstance(label, str) for name, label in entries)


def read_description(folder: Path, settings: Mapping[str, Any] | None = None) -> Description:
    """Reads the folder's description file, or else `settings`, its `quantization_config`."""
    paths = [path for name in FILE_NAMES if (path := folder / name).is_file()]
    if len(paths) > 1 and paths[0].name not in _PREFERRED:
        raise OverlayError(
            f"{folder} has {' and '.join(path.name for path in paths)}. Give each export a folder "
            "of its own."
        )
    if paths:
        return _parse(paths[0], _read_object(paths[0]))
    if settings and holds_labels(settings):
        return _parse(folder / "config.json", settings)
    raise OverlayError(
        f"{folder} has no {FILE_NAMES[0]}, so it is no ModelSlim export. Leave out "
        f"--quantization {METHOD}, or name the folder that the tool wrote."
    )


def _parse(path: Path, entries: Mapping[str, Any]) -> Description:
    """Validate a description's entries, and keep the tensors' labels."""
    group_size = entries.get("group_size") or 0
    if type(group_size) is not int:
        raise OverlayError(f"{path} has group_size {group_size!r}, which must be a whole number.")
    for name, recipe in entries.items():  # their scales have the names and labels of int8's
        if name.endswith(("attn.quant_type", "fa_quant_type")) and "FP" in str(recipe).upper():
            raise OverlayError(
                f"{path} has {name} {recipe!r}, and only an int8 cache is supported. Export the "
                "model with INT8 attention, or with none."
            )
    # Settings and tensors are keys of the same object. Only tensors' names have a dot.
    labels = {n: v for n, v in entries.items() if "." in n and not n.endswith(".quant_type")}
    for name, label in labels.items():
        if label not in _LABELS:
            raise OverlayError(
                f"{path} labels {name} {label!r}, which is not supported."
                f"{nearest(str(label).upper(), _LABELS)} Supported: {', '.join(_LABELS)}."
            )
    if not labels:
        raise OverlayError(f"{path} describes no tensor. Export or download the model again.")
    normalized = normalizer_for(labels)
    return Description(
        str(path),
        {normalized(name): label for name, label in labels.items()},
        {label: ModelSlimFormat(scheme, max(group_size, 0)) for label, scheme in SCHEMES.items()},
        has_dynamic_cache=any(
            name.endswith("attn.quant_type") and "DYNAMIC" in str(recipe)
            for name, recipe in entries.items()
        ),
    )


def _read_object(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
        entries = json.loads(path.read_bytes())  # which also takes a byte-order mark
        if not isinstance(entries, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise OverlayError(
            f"{path} cannot be read: {error}. Export or download the model again."
        ) from None
    return entries
