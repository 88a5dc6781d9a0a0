"""Remembers the options that a layer was built with, as vLLM keeps only some on the layer."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache

Options = dict[str, object]

_ATTRIBUTE = "_overlay_options"
_signature = cache(inspect.signature)


def note_options(
    layer: object, build: Callable[..., object], args: tuple, kwargs: Mapping[str, object]
) -> None:
    """Keep on a layer those arguments of `build` that are neither None nor their default."""
    signature = _signature(build)
    options: Options = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            options |= value
        elif value is not layer and not _is_default(value, parameter.default):
            options[name] = value
    vars(layer)[_ATTRIBUTE] = _without_none(options)


def options_of(layer: object) -> Options | None:
    """Return a copy of a layer's options, or None if it was built in a way that noted none."""
    options = vars(layer).get(_ATTRIBUTE)
    return None if options is None else dict(options)


def fields_of(record: object) -> Options:
    """Return the fields that are set in a dataclass, in which vLLM passes several options."""
    assert is_dataclass(record)
    return _without_none({field.name: getattr(record, field.name) for field in fields(record)})


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, str | int | float | tuple) and value == default)


def _without_none(options: Options) -> Options:
    return {name: value for name, value in options.items() if value is not None}
