"""What a package of patches rests on, and what `check` makes of it, on small packages."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ascend_overlay.audit.release import Release
from ascend_overlay.patching.index import load_index
from ascend_overlay.patching.record import Kind
from ascend_overlay.version_gates.footprint import footprint
from ascend_overlay.version_gates.source import Folder

POOLS = """
class Base:
    def take(self): ...
class Pool(Base):
    def take(self): ...
Pool().take()
"""
OURS = "from vllm.a import Pool\nclass Ours(Pool):\n    def take(self): self.to()"


def _write(package, modules):
    package.mkdir(parents=True, exist_ok=True)
    for name, code in ({"__init__": ""} | modules).items():
        (package / f"{name}.py").write_text(code)


def _vllm(site, **modules):
    _write(site / "vllm", modules)
    return Release(Folder(site))


@pytest.fixture
def declare(tmp_path, monkeypatch):
    """A patch of the package `ours`, in whose file `code` stands."""

    def declare(code="", target="elsewhere:f", kind=Kind.WRAP):
        _write(tmp_path / "ours", {"patch": code})
        monkeypatch.setitem(sys.modules, "ours", SimpleNamespace(__path__=[tmp_path / "ours"]))
        fields = {"targets": {target: print}, "kind": kind, "versions": ">0"}
        return replace(load_index()[0], id="one", package="ours", module="ours.patch", **fields)

    return declare


def test_what_shares_site_packages_with_vllm_or_the_patches_does_not_count(tmp_path, declare):
    patch = declare(OURS)
    code = "from torch import Module\n" + POOLS.replace("class Base", "class Base(Module)")
    apart = footprint([patch], "1", _vllm(tmp_path / "apart", a=code))
    _write(tmp_path / "torch", {"__init__": "class Module:\n    def to(self): ..."})
    beside = _vllm(
        tmp_path, a=code.replace("class Pool(Base)", "from . import a\nclass Pool(a.Base)")
    )
    assert footprint([patch], "1", beside) == apart
    assert beside.find("vllm.a:Pool.to") is None
