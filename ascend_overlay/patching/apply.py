"""Applies each patch as soon as its target's module has run, or just before it is loaded."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import repeat
from operator import is_
from types import ModuleType
from typing import Any

import wrapt

from ascend_overlay import import_hooks
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.index import two_owners
from ascend_overlay.patching.record import Kind, Patch, Target


class Patcher:
    def __init__(self, patches: Sequence[Patch], applied: set[str] | None = None) -> None:
        """`applied` holds the targets that are in place, where another Patcher came first."""
        self.patches = patches
        self._preceding: dict[str, tuple[Patch, str]] = {}
        self._by_module: dict[str, list[tuple[Patch, str]]] = defaultdict(list)
        for patch in patches:
            for target in patch.targets:
                module, qualname, _ = Target.parse(target)
                if patch.kind is Kind.PRECEDE:
                    self._preceding[f"{module}.{qualname}"] = patch, target
                else:
                    self._by_module[module].append((patch, target))
        self._applied = set() if applied is None else applied
        self._replacements: list[tuple[Any, Patch]] = []

    def arm(self) -> None:
        """Patch the modules that are loaded, and watch for the rest. Safe to repeat."""
        for name in self._preceding:
            import_hooks.before_loading(name, self._precede)
        for name in self._by_module:
            import_hooks.after_import(name, self._patch_fresh_module)
        for name in self._by_module.keys() & sys.modules.keys():
            self._patch_module(sys.modules[name], importers=list(sys.modules.values()))

    def apply_all(self) -> None:
        """Import every target, so that no patch is left waiting and none failed unseen.

        But for those of `precede` patches, which matter only if something else loads them.
        """
        for name in self._by_module:
            import_module(name)
        self.arm()

    def applied(self) -> list[Patch]:
        """The patches that are wholly in place in this process."""
        return [patch for patch in self.patches if self._applied.issuperset(patch.targets)]

    def _precede(self, spec: ModuleSpec) -> None:
        patch, target = self._preceding[spec.name]
        if target in self._applied:
            return
        try:
            patch.targets[target](spec)
        except OverlayError:
            raise
        except Exception as error:
            raise OverlayError(_describe_failure(patch, target, error)) from error
        self._applied.add(target)

    def _patch_fresh_module(self, module: ModuleType) -> None:
        self._applied -= {target for _, target in self._by_module[module.__name__]}
        # Only a circular import can hold an original by now, and those follow it in sys.modules.
        loaded = list(sys.modules.values())
        start = next((i for i, other in enumerate(loaded) if other is module), 0)
        self._patch_module(module, importers=loaded[start:])

    def _patch_module(self, module: ModuleType, importers: Sequence[ModuleType]) -> None:
        for patch, target in self._by_module[module.__name__]:
            if target in self._applied:
                continue
            self._refuse_second_owner(patch, target, module)
            try:
                replacement = _apply(patch, target, module, importers)
            except Exception as error:
                raise OverlayError(_describe_failure(patch, target, error)) from error
            self._applied.add(target)
            if callable(replacement) or isinstance(replacement, classmethod | property):
                self._replacements.append((replacement, patch))

    def _refuse_second_owner(self, patch: Patch, target: str, module: ModuleType) -> None:
        """The index compares names, but a re-export gives one object a second name."""
        found: Any = module
        for name in Target.parse(target).qualname.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        for replacement, owner in self._replacements:
            if found is replacement and owner is not patch and patch.kind is not Kind.REGISTER:
                raise two_owners(owner, patch, target)


def _apply(patch: Patch, target: str, module: ModuleType, importers: Iterable[ModuleType]) -> Any:
    """Returns the replacement, if there is one."""
    change = patch.targets[target]
    owner, name, original = wrapt.resolve_path(module, Target.parse(target).qualname)
    if patch.kind is Kind.REGISTER:
        change(getattr(owner, name))
        return None
    wrapt.apply_patch(owner, name, replacement := _replacement(change, original))
    if owner is module:
        _rebind(importers, name, original, replacement)
    return replacement


def _replacement(change: Any, original: Any) -> Any:
    if isinstance(original, staticmethod | classmethod):
        return type(original)(_replacement(change, original.__func__))
    replacement = change(original)
    # A closure takes the original's name, so that pickle finds it and inspect sees the signature.
    if inspect.isfunction(original) and "<locals>" in getattr(replacement, "__qualname__", ""):
        functools.update_wrapper(replacement, original)
    return replacement


def _rebind(importers: Iterable[ModuleType], name: str, original: Any, replacement: Any) -> None:
    """Reach the modules that ran `from module import name` before the patch."""
    for importer in importers:
        if not issubclass(type(importer), ModuleType):
            continue
        # Past any __getattribute__, which would wake a lazy module.
        namespace = object.__getattribute__(importer, "__dict__")
        if not any(map(is_, namespace.values(), repeat(original))):  # far quicker than the loop
            continue
        # A constant such as True is everywhere, so there only the name tells.
        for alias in list(namespace) if callable(original) else [name]:
            if alias in namespace and namespace[alias] is original:
                namespace[alias] = replacement


def _describe_failure(patch: Patch, target: str, error: Exception) -> str:
    way_out = "" if patch.indispensable else f", or set ASCEND_OVERLAY_SKIP={patch.id}"
    return (
        f"Patch {patch.label} cannot be applied to {target}: {type(error).__name__}: {error}. "
        f"Install an unmodified, supported vLLM release{way_out}."
    )
