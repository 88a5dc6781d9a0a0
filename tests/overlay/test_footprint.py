"""What a package of patches rests on, and what `check` makes of it, on small packages."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ascend_overlay.audit.check import check
from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.index import load_index
from ascend_overlay.patching.record import Kind
from ascend_overlay.version_gates.footprint import footprint
from ascend_overlay.version_gates.gate import changes_by_release
from ascend_overlay.version_gates.generate import generate_record
from ascend_overlay.version_gates.records import records_folder, save_record
from ascend_overlay.version_gates.source import Folder
from tests.overlay.conftest import RELEASE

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
    (site / "PKG-INFO").write_text(f"Version: {RELEASE}\nRequires-Dist: torch==1.0\n")
    return ReleaseSymbols(Folder(site))


@pytest.fixture
def declare(tmp_path, monkeypatch):
    """A patch of the package `ours`, in whose file `code` stands."""

    def declare(code="", target="elsewhere:f", kind=Kind.WRAP, relies_on=()):
        _write(tmp_path / "ours", {"patch": code})
        monkeypatch.setitem(sys.modules, "ours", SimpleNamespace(__path__=[tmp_path / "ours"]))
        fields = {"targets": {target: print}, "kind": kind, "versions": ">0"}
        fields["relies_on"] = relies_on
        return replace(load_index()[0], id="one", package="ours", module="ours.patch", **fields)

    return declare


@pytest.fixture
def upgrade(tmp_path):
    """Gates `old`, which then passes, and gives the verdict and findings of `check` on `new`."""

    def upgrade(patch, old, new):
        before = _vllm(tmp_path / "old", **old)
        save_record(generate_record(before, [patch], None), records_folder(patch))
        assert check(before, [patch], offline=True).ok
        report = check(_vllm(tmp_path / "new", **new), [patch], offline=True)
        found = {item.drift.symbol: item.drift.kind for item in report.findings if not item.ok}
        return report.verdicts[patch.id], found

    return upgrade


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


@pytest.mark.parametrize("code", ["import vllm.a\nvllm.a.Pool()", "import vllm.a as a\na.x"])
def test_an_imported_module_is_missed(declare, upgrade, code):
    assert upgrade(declare(code), {"a": POOLS}, {}) == ("removed", {"vllm:a": "removed"})


def test_a_module_of_vllm_can_be_preceded(tmp_path, declare, upgrade):
    patch = declare(target="vllm:a", kind=Kind.PRECEDE)
    assert upgrade(patch, {"a": POOLS}, {}) == ("removed", {"vllm:a": "removed"})
    for folder, is_missed in ("old", False), ("new", True):
        changes = changes_by_release(ReleaseSymbols(Folder(tmp_path / folder)), [patch])
        assert ("vllm:a" in changes[RELEASE]) == is_missed


def test_a_subclass_rests_on_every_ancestor(declare, upgrade):
    new = POOLS.replace("class Base:", "class Base:\n    @abstractmethod\n    def give(self): ...")
    assert upgrade(declare(OURS), {"a": POOLS}, {"a": new}) == ("body", {"vllm.a:Base": "body"})


@pytest.mark.parametrize(
    ("base", "body", "bypassed"),
    [
        ("Middle", "return 1", True),
        ("Middle", "return self.inner.take()", True),
        ("Middle", "return super().take()", False),
        ("Middle", "return a.Pool.take(self)", False),
        ("a.Base", "return 1", False),
        ("Pool", "return 1", False),  # a namesake
    ],
)
def test_a_new_override_in_vllm_bypasses_a_patch(declare, upgrade, base, body, bypassed):
    known = "from . import a\nclass Middle(a.Pool): ...\nclass Old(Middle):\n def take(self): ..."
    new = f"from . import a\nfrom .b import Middle\nclass Pool: ...\nclass New({base}):\n"
    old = {"a": POOLS, "b": known}
    patch = declare(target="vllm.a:Pool.take")
    verdict, found = upgrade(patch, old, old | {"c": f"{new} def take(self): {body}"})
    assert verdict == ("bypassed" if bypassed else "unchanged")
    assert found == ({"vllm.c:New.take": "bypassed"} if bypassed else {})


QUEUES = """
class Base:
    def __init__(self):
        for _ in range(1):
            self.queue, self.size = [], 0
        class Inner:
            def __init__(self): self.items = []
    def load(self): self.model: int = 1
class Queue(Base): ...
"""


@pytest.mark.parametrize(
    ("member", "old", "new", "verdict"),
    [
        ("queue", "self.queue", "self.items", "removed"),
        ("queue", "[], 0", "{}, 0", "body"),
        ("queue", "class Queue(Base): ...", "class Queue(Base):\n def queue(s): ...", "signature"),
        ("queue", "int = 1", "int = 2", "unchanged"),
        ("model", "self.model", "other.model", "removed"),
        ("load", "int = 1", "int = 2", "body"),
    ],
)
def test_what_a_patch_relies_on_is_watched(declare, upgrade, member, old, new, verdict):
    symbol = f"vllm.a:Queue.{member}"
    found = upgrade(declare(relies_on=(symbol,)), {"a": QUEUES}, {"a": QUEUES.replace(old, new)})
    assert found == (verdict, {} if verdict == "unchanged" else {symbol: verdict})


def test_gate_refuses_to_record_a_patch_that_relies_on_nothing(tmp_path, declare):
    patch = declare(relies_on=("vllm.a:Queue.items",))  # the inner class's
    with pytest.raises(OverlayError, match=r"rests on: vllm\.a:Queue\.items\."):
        generate_record(_vllm(tmp_path, a=QUEUES), [patch], None)


def test_a_mistyped_target_gets_the_nearest(tmp_path, declare):
    report = check(_vllm(tmp_path, a=POOLS), [declare(target="vllm.a:Pool.tak")], offline=True)
    assert [item.drift.successors for item in report.findings] == [["vllm.a:Pool.take"]]


def test_against_reads_a_version_as_the_gates_do(tmp_path, declare):
    vllm, patch = _vllm(tmp_path), declare()
    assert check(vllm, [patch], f"{RELEASE}+empty", offline=True).against == RELEASE
    with pytest.raises(OverlayError, match=rf"0\.1\.0 has no record\. Use one of .*{RELEASE}"):
        check(vllm, [patch], "0.1.0", offline=True)
