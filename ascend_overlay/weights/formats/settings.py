"""Defines what a `quantization_config` is read into, for the formats that have no description."""

from abc import ABC
from collections.abc import Mapping
from types import MappingProxyType
from typing import TypeVar

import msgspec

from ascend_overlay.errors import OverlayError
from ascend_overlay.weights.quant_weight import MatrixFormat, WidenedFormat
from ascend_overlay.weights.tensor_files import TensorFiles

T = TypeVar("T")


class Settings(ABC):  # noqa: B024
    """Finds the quantized tensors of a checkpoint.

    The files decide which those are, as the tools' lists of skipped layers follow many rules.
    """

    formats: Mapping[str, MatrixFormat] = MappingProxyType({})  # by label

    def label(self, files: TensorFiles) -> dict[str, str]:
        """Return the label of each weight that can stay quantized."""
        return {}

    def widen(self, files: TensorFiles) -> dict[str, WidenedFormat]:
        """Return the format of each tensor that no chip has a matmul for."""
        return {}


def parse(entries: object, kind: type[T], supported: str) -> T:
    """Convert a `quantization_config`, or raise a start-up error that says what is `supported`."""
    try:
        return msgspec.convert(entries, kind)
    except msgspec.ValidationError as error:
        raise unsupported(str(error).replace("`$.", "`"), supported) from None


def unsupported(fault: str, supported: str) -> OverlayError:
    return OverlayError(
        f"The quantization_config in config.json cannot be served: {fault}. {supported}. Serve "
        "such a checkpoint, or undo any edit of that file."
    )
