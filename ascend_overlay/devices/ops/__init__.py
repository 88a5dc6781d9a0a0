"""Holds the record of each operator: its role, plain torch, trial, tolerance and sample shapes."""

import pkgutil
from importlib import import_module

from ascend_overlay.devices.op import Op


def all_ops() -> list[Op]:
    """Return the records of this package's modules, always in the same order."""
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    found = (value for module in modules for value in vars(module).values())
    return list(dict.fromkeys(value for value in found if isinstance(value, Op)))
