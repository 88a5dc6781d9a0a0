"""Chooses the reader of a checkpoint by the `quant_method` in its config.json."""

from collections.abc import Callable, Mapping
from typing import Any

from ascend_overlay.errors import OverlayError, nearest
from ascend_overlay.weights.description import METHOD, Description
from ascend_overlay.weights.formats.awq_gptq import awq_settings, gptq_settings
from ascend_overlay.weights.formats.compressed_tensors import CompressedSettings
from ascend_overlay.weights.formats.settings import Settings
from ascend_overlay.weights.formats.small_floats import FP8Settings, MXFP4Settings
from ascend_overlay.weights.tensor_files import TensorFiles

_READERS: dict[str, Callable[[Mapping[str, object]], Settings]] = {
    "compressed-tensors": CompressedSettings,
    "awq": awq_settings,
    "gptq": gptq_settings,
    "fp8": FP8Settings,
    "mxfp4": MXFP4Settings,
}
# vLLM's other names for them, mostly after a GPU kernel.
_ALIASES = {
    "compressed_tensors": "compressed-tensors",
    "auto_awq": "awq",
    "awq_marlin": "awq",
    "auto_gptq": "gptq",
    "gptq_marlin": "gptq",
    "gpt_oss_mxfp4": "mxfp4",
}
FLAG_VALUES = (METHOD, *_READERS, *_ALIASES)
_STORED_METHOD = "checkpoint_method"  # where `claim` keeps a `quant_method`


def stored_method(settings: Mapping[str, Any]) -> str:
    """Return the method that a `quantization_config` names, or "" if it names none."""
    name = str(settings.get(_STORED_METHOD) or settings.get("quant_method") or "").lower()
    return _ALIASES.get(name, name)


def read_settings(settings: Mapping[str, Any]) -> Settings | None:
    """Check a `quantization_config`. Returns None for ModelSlim's, which is not in there."""
    method = stored_method(settings)
    if method in ("", METHOD):
        return None
    check_method(method)
    return _READERS[method](settings)


def check_method(method: str) -> None:
    """Raise a start-up error unless a reader has this name."""
    if method not in FLAG_VALUES:
        raise OverlayError(
            f"Quantization ({method}) is not supported.{nearest(method, _READERS)} Serve an "
            f"unquantized checkpoint, one from ModelSlim, or one in {', '.join(_READERS)}."
        )


def check_flag(flag: str | None, model: str, method: str) -> None:
    """Check that --quantization names the checkpoint's `method`, which is "" if it has none."""
    if flag not in (None, METHOD) and _ALIASES.get(flag, flag) != method:
        found = f"is in {method}" if method else "has no quantization_config in its config.json"
        raise OverlayError(
            f"--quantization {flag} does not fit {model}, which {found}. Leave the flag out: "
            "weights are not quantized while loading."
        )


def claim(settings: dict[str, Any]) -> None:
    """Make a `quantization_config` name our method, so that vLLM takes none of its own paths."""
    settings.update({_STORED_METHOD: stored_method(settings), "quant_method": METHOD})


def describe(settings: Settings, files: TensorFiles, config_file: str) -> Description:
    """Return the labels that a description file would hold."""
    found = Description(config_file, settings.label(files), settings.formats, settings.widen(files))
    if not found.labels and not found.widened:
        raise OverlayError(
            f"{config_file} has a quantization_config, but no tensor is stored as it says. If the "
            "weights are unquantized, remove that entry."
        )
    return found
