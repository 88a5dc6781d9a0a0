"""Runs callbacks before and after a module is imported.

It is loaded as Python starts, so it imports nothing that the interpreter has not loaded already.
That rules out wrapt's post-import hooks, which also fire only once: after one raised, a second
import would succeed unpatched.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Callback = Callable[[ModuleType], None]

_before: "dict[str, Callback]" = {}
_after: "dict[str, Callback]" = {}
_before_loading: "dict[str, Callable[[ModuleSpec], None]]" = {}


def before_import(name: str, callback: "Callback") -> None:
    """Call `callback` whenever module `name` is about to run. If it raises, that import fails."""
    _before[name] = callback
    _install_finder()


def after_import(name: str, callback: "Callback") -> None:
    """Call `callback` whenever module `name` has run. If it raises, that import fails."""
    _after[name] = callback
    _install_finder()


def before_loading(name: str, callback: "Callable[[ModuleSpec], None]") -> None:
    """Call `callback` before module `name` is created, which is when a C++ one is loaded."""
    _before_loading[name] = callback
    _install_finder()


def _install_finder() -> None:
    if _HookFinder not in sys.meta_path:
        sys.meta_path.insert(0, _HookFinder)


class _HookFinder:
    searching: "set[str]" = set()  # noqa: RUF012

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Other hooks of this kind search sys.meta_path too, and so come back here.
        if name in cls.searching or not (
            name in _before or name in _after or name in _before_loading
        ):
            return None
        cls.searching.add(name)
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    if spec.loader is not None:
                        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            cls.searching.discard(name)


class _Loader:
    """Wraps a loader to run the callbacks on loading, so that `find_spec` alone stays harmless."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "ModuleSpec") -> "Any":
        if spec.name in _before_loading:
            _before_loading[spec.name](spec)
        return self._loader.create_module(spec)

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        if name in _before:
            _before[name](module)
        self._loader.exec_module(module)
        if name in _after:
            _after[name](module)
