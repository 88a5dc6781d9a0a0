"""Checks uses of torch_npu against the real package. Runs where that has been imported."""

import inspect
import pkgutil
from inspect import Parameter

import torch


def faults_in(uses):
    from torch_npu.op_plugin.atb import _atb_ops

    _atb_ops._register_atb_extensions()  # until then ATB's operators are there by name only
    return [f"{use.where}: {use.name} {fault}" for use in uses if (fault := _fault(use))]


def _fault(use):
    path, _, name = use.name.rpartition(".")
    try:
        owner = pkgutil.resolve_name(path)
        # Its settings objects take any name, and act on those that their code mentions.
        if use.assigned and inspect.ismethod(owner.__setattr__):
            return None if name in owner.__setattr__.__code__.co_consts else "is no setting"
        found = getattr(owner, name)
    except AttributeError:
        return "does not exist"
    if not (use.complete or use.positional or use.keywords):
        return None
    errors = [_binding_error(signature, use) for signature in _signatures(found)]
    return "; ".join(errors) if all(errors) else None


def _binding_error(signature, use):
    bind = signature.bind if use.complete else signature.bind_partial
    try:
        bind(*[None] * use.positional, **dict.fromkeys(use.keywords))
    except TypeError as error:
        return str(error)
    return None


def _signatures(function):
    if not isinstance(function, torch._ops.OpOverloadPacket):
        return [inspect.signature(function)]
    schemas = (getattr(function, overload)._schema for overload in function.overloads())
    return [inspect.Signature(list(map(_parameter, schema.arguments))) for schema in schemas]


def _parameter(argument):
    kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    default = None if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, kind, default=default)
