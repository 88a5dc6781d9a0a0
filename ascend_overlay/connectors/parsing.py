"""Parses the connectors' settings, in the forms in which people write them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from ascend_overlay.errors import OverlayError, nearest

S = TypeVar("S", bound=msgspec.Struct)

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)


class Size(int):
    """Bytes, written as a number or like `4GB`. The units are powers of 1024."""


def read_settings(kind: type[S], given: Any, where: str) -> S:
    """Convert `given` to `kind`. Numbers and switches may be strings, and null is the default."""
    if not isinstance(given, Mapping):
        raise OverlayError(f"{where} must be a JSON object.")
    tidy = {
        name: value.strip() if isinstance(value, str) else value
        for name, value in given.items()
        if value is not None
    }
    try:
        return msgspec.convert(tidy, kind, strict=False, dec_hook=lambda _, text: _size(text))
    except msgspec.ValidationError as error:
        raise OverlayError(f"{where}: {str(error).replace('`$.', '`')}. Correct it.") from None


def ignored(kind: type[msgspec.Struct], given: Mapping[str, Any], where: str) -> Iterator[str]:
    """Yield a warning for each setting that `kind` does not have."""
    known = kind.__struct_fields__
    for name in given:
        if name not in known:
            yield f"{where}: {name} is ignored.{nearest(name, known, cutoff=0.85)}"


def _size(value: Any) -> Size:
    found = _SIZE.fullmatch(str(value))
    if not found:
        raise ValueError(f"Expected a size such as 4GB or a number of bytes, got {value!r}")
    return Size(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))
