"""Offers entry points that exist in this process only.

One declared in the wheel would make vLLM import and log the overlay even when it is switched off.
"""

import sys
from collections.abc import Iterator
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

from ascend_overlay import __version__

_NAME = "ascend-overlay-plugins"


class _Plugins(metadata.Distribution):
    def __init__(self, entry_points: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {__version__}\n",
            "entry_points.txt": entry_points,
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Any:
        return Path(__file__).parents[2] / path


class _PluginFinder(metadata.DistributionFinder):
    def __init__(self, plugins: _Plugins) -> None:
        self._plugins = plugins

    def find_spec(self, *_: object) -> None:
        """Find no module. Everything on sys.meta_path is asked, so the method must exist."""

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if context is None or (context.name in (None, _NAME) and context.path is sys.path):
            yield self._plugins


def offer_entry_point(group: str, name: str, value: str) -> None:
    sys.meta_path.append(_PluginFinder(_Plugins(f"[{group}]\n{name} = {value}\n")))
