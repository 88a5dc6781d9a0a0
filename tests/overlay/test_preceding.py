"""Patches that run before a module is loaded, and patches for what may not be installed."""

import importlib
import sys

import pytest

from ascend_overlay import import_hooks
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.apply import Patcher
from ascend_overlay.patching.index import select
from ascend_overlay.patching.record import Kind
from tests.overlay.test_patching import make_patch, plus_one


@pytest.fixture(autouse=True)
def _package(tmp_path, monkeypatch):
    (tmp_path / "outer").mkdir()
    (tmp_path / "outer/inner.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(import_hooks, "_before_loading", {})
    yield
    for name in ("outer", "outer.inner"):
        sys.modules.pop(name, None)


def preceding(function):
    patcher = Patcher([make_patch({"outer:inner": function}, kind=Kind.PRECEDE)])
    patcher.apply_all()
    return patcher


def test_it_waits_for_the_import_and_runs_once_before_the_module_exists():
    seen = []
    patcher = preceding(lambda spec: seen.append((spec.name, spec.name in sys.modules)))
    assert (seen, patcher.applied()) == ([], [])
    for _ in range(2):
        assert importlib.import_module("outer.inner").VALUE == 1
        del sys.modules["outer.inner"]
    assert (seen, patcher.applied()) == ([("outer.inner", False)], patcher.patches)


def test_a_failure_stops_the_import_and_every_retry():
    patcher = preceding(lambda spec: 1 / 0)
    for _ in range(2):
        with pytest.raises(OverlayError, match="outer:inner: ZeroDivisionError"):
            importlib.import_module("outer.inner")
    assert patcher.applied() == []


@pytest.mark.parametrize("installed", [False, True])
def test_a_patch_is_chosen_only_if_what_it_mends_is_installed(installed):
    patch = make_patch({"outer:f": plus_one}, only_if=lambda: installed)
    assert select([patch], "1.0", ()) == [patch] * installed
