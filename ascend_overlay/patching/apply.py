"""Applies each patch as soon as its target's module has run, or just before it is loaded."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import repeat
from operator import is_
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from ascend_overlay import import_hooks
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.index import two_owners
from ascend_overlay.patching.record import Kind, Patch, Target


class Change(NamedTuple):
    """One target of one patch."""

    patch: Patch
    target: str

    @property
    def key(self) -> tuple[str, str]:
        return self.patch.id, self.target


class Patcher:
    """Applies a set of patches in this process, and tracks which are in place."""

    def __init__(
        self, patches: Sequence[Patch], applied: set[tuple[str, str]] | None = None
    ) -> None:
        """Sort the patches by module. `applied` holds the changes that an earlier Patcher made."""
        self.patches = patches
        self._preceding: dict[str, Change] = {}
        self._by_module: dict[str, list[Change]] = defaultdict(list)
        for patch in sorted(patches, key=_nesting_order):
            for target in patch.targets:
                parsed = Target.parse(target)
                if patch.kind is Kind.PRECEDE:
                    self._preceding[f"{parsed.module}.{parsed.qualname}"] = Change(patch, target)
                else:
                    self._by_module[parsed.module].append(Change(patch, target))
        self._applied = set() if applied is None else applied
        self._replacements: list[tuple[object, Patch]] = []

    def arm(self) -> None:
        """Patch the modules that are loaded, and watch for the rest. Safe to repeat."""
        for name in self._preceding:
            import_hooks.before_loading(name, self._precede)
        for name in self._by_module:
            import_hooks.after_import(name, self._patch_fresh_module)
        for name in [name for name in self._by_module if name in sys.modules]:
            self._patch_module(sys.modules[name], importers=list(sys.modules.values()))

    def apply_all(self) -> None:
        """Import every target, so that no patch is left waiting and none failed unseen.

        But for those of `precede` patches, which matter only if something else loads them.
        """
        for name in self._by_module:
            import_module(name)
        self.arm()

    def applied(self) -> list[Patch]:
        """Return the patches that are wholly in place in this process."""
        return [
            patch
            for patch in self.patches
            if all(Change(patch, target).key in self._applied for target in patch.targets)
        ]

    def _precede(self, spec: ModuleSpec) -> None:
        change = self._preceding[spec.name]
        if change.key in self._applied:
            return
        try:
            change.patch.targets[change.target](spec)
        except OverlayError:
            raise
        except Exception as error:
            raise OverlayError(_describe_failure(change, error)) from error
        self._applied.add(change.key)

    def _patch_fresh_module(self, module: ModuleType) -> None:
        self._applied -= {change.key for change in self._by_module[module.__name__]}
        # Only a circular import can hold an original by now, and those follow it in sys.modules.
        loaded = list(sys.modules.values())
        start = next((i for i, other in enumerate(loaded) if other is module), 0)
        self._patch_module(module, importers=loaded[start:])

    def _patch_module(self, module: ModuleType, importers: Sequence[ModuleType]) -> None:
        for change in self._by_module[module.__name__]:
            if change.key in self._applied:
                continue
            self._refuse_second_owner(change, module)
            try:
                replacement = _apply(change, module, importers)
            except Exception as error:
                raise OverlayError(_describe_failure(change, error)) from error
            self._applied.add(change.key)
            if callable(replacement) or isinstance(replacement, classmethod | property):
                self._replacements.append((replacement, change.patch))

    def _refuse_second_owner(self, change: Change, module: ModuleType) -> None:
        """Refuse a target that another patch has taken under another name, through a re-export."""
        patch = change.patch
        if patch.kind in (Kind.REGISTER, Kind.INSTANCE) or patch.is_site_wrap:
            return
        found: object = module
        for name in Target.parse(change.target).qualname.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        for replacement, owner in self._replacements:
            if found is replacement and owner is not patch:
                raise two_owners(owner, patch, change.target)


def _nesting_order(patch: Patch) -> int:
    """Rank the patches of one target from the innermost. Ties keep the index's order."""
    if patch.is_site_wrap:
        return 2
    return 1 if patch.kind is Kind.INSTANCE else 0


def _apply(change: Change, module: ModuleType, importers: Iterable[ModuleType]) -> object:
    """Make one change, and return the replacement if there is one."""
    function = change.patch.targets[change.target]
    owner, name, original = wrapt.resolve_path(module, Target.parse(change.target).qualname)
    if change.patch.kind is Kind.REGISTER:
        function(getattr(owner, name))
        return None
    if change.patch.kind is Kind.INSTANCE:
        is_method = inspect.isclass(owner) and inspect.isfunction(original)
        function = functools.partial(_change_after_each_call, change, is_method)
    replacement = _replacement(function, original)
    wrapt.apply_patch(owner, name, replacement)
    if owner is module:
        _rebind(importers, name, original, replacement)
    return replacement


def _change_after_each_call(
    change: Change, is_method: bool, original: Callable[..., object]
) -> Callable[..., object]:
    """Wrap an instance patch's target, so that the patch is given each object that it makes."""
    if not inspect.isfunction(original) or inspect.iscoroutinefunction(original):
        raise TypeError("an instance patch needs a plain function or method")

    def make_then_change(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        try:
            change.patch.targets[change.target](args[0] if is_method else result)
        # These mean that the object is not what the patch expects. Others, such as running out
        # of memory, are the caller's to handle.
        except (AttributeError, LookupError, TypeError) as error:
            raise OverlayError(_describe_failure(change, error)) from error
        return result

    return make_then_change


def _replacement(function: Callable[[Any], Any], original: Any) -> Any:
    if isinstance(original, staticmethod | classmethod):
        return type(original)(_replacement(function, original.__func__))
    replacement = function(original)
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


def _describe_failure(change: Change, error: Exception) -> str:
    patch, target = change.patch, change.target
    way_out = "" if patch.indispensable else f", or set ASCEND_OVERLAY_SKIP={patch.id}"
    return (
        f"Patch {patch.label} cannot be applied to {target}: {type(error).__name__}: {error}. "
        f"Install an unmodified, supported vLLM release{way_out}."
    )
