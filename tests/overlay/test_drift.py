"""What became of a symbol, and whether it is still used, on small packages named vllm."""

import json
from itertools import count

import pytest

from ascend_overlay.audit.callers import is_used
from ascend_overlay.audit.drift import trace
from ascend_overlay.audit.naming import unknown_symbol
from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.version_gates.fingerprint import fingerprint
from ascend_overlay.version_gates.source import Folder
from tests.support.processes import command, refusal

PLAN = "def plan(groups, memory):\n    pages = count_pages(groups)\n    return memory // pages\n"
STRANGER = "def plan(route):\n    return route.stops[0].name\n"
POOL = "class Pool:\n    def take(self, blocks):\n        return self.free.pop(blocks)\n"


@pytest.fixture
def release(tmp_path):
    numbers = count()

    def write(**modules):
        package = tmp_path / str(next(numbers)) / "vllm"
        package.mkdir(parents=True)
        for name, code in ({"__init__": "raise SystemExit('vLLM ran')"} | modules).items():
            (package / f"{name}.py").write_text(code)
        return ReleaseSymbols(Folder(package.parent))

    return write


def _trace(symbol, old, new):
    return trace(symbol, fingerprint(old, symbol), old, new)


@pytest.mark.parametrize(
    ("modules", "kind", "now"),
    [
        ({"a": PLAN.replace(":\n", ":  # new\n    'Doc.'\n\n")}, "unchanged", "a:plan"),
        ({"a": PLAN.replace("//", "/")}, "body", "a:plan"),
        ({"a": PLAN.replace("memory):", "memory: int):")}, "body", "a:plan"),
        ({"a": PLAN.replace("memory", "blocks")}, "signature", "a:plan"),
        ({"a": PLAN.replace("memory):", "memory=0):")}, "signature", "a:plan"),
        ({"a": f"async {PLAN}"}, "signature", "a:plan"),
        ({"b": PLAN.replace("memory):", "memory, spare):"), "c": STRANGER}, "moved", "b:plan"),
        ({"a": "from .b import *", "b": PLAN}, "moved", "b:plan"),
        (
            {"a": "from . import b\nplan = b.size", "b": PLAN.replace("plan", "size")},
            "moved",
            "b:size",
        ),
        ({"b": STRANGER}, "removed", None),
        ({"a": "class C:\n def plan(groups, memory): ...", "b": "plan = 1"}, "removed", None),
    ],
)
def test_the_first_kind_that_holds_is_reported(release, modules, kind, now):
    drift = _trace("vllm.a:plan", release(a=PLAN), release(**modules))
    assert (drift.kind, drift.now) == (kind, now and f"vllm.{now}")


def test_a_twin_that_was_always_there_is_no_move(release):
    assert _trace("vllm.a:plan", release(a=PLAN, b=PLAN), release(b=PLAN)).kind == "removed"


def test_a_rewritten_symbol_has_moved_if_its_importers_followed_it(release):
    old = release(a=PLAN, user="from vllm.a import plan")
    drift = _trace("vllm.a:plan", old, release(b=STRANGER, user="from vllm.b import plan"))
    assert (drift.kind, drift.now) == ("moved", "vllm.b:plan")


def test_a_record_alone_shows_only_a_move_of_unchanged_code(release):
    before = fingerprint(release(a=PLAN), "vllm.a:plan")
    assert trace("vllm.a:plan", before, None, release(b=STRANGER, c=PLAN)).now == "vllm.c:plan"
    assert trace("vllm.a:plan", before, None, release(b=STRANGER)).kind == "removed"


def test_re_exports_are_followed_and_missed_when_dropped(release):
    old = release(a="from .b import plan", b=PLAN)
    edited = release(a="from vllm.b import plan", b=PLAN.replace("//", "/"))
    assert _trace("vllm.a:plan", old, edited).kind == "body"
    dropped = _trace("vllm.a:plan", old, release(a="", b=PLAN))
    assert (dropped.kind, dropped.now, dropped.reachable) == ("moved", "vllm.b:plan", False)


def test_a_method_is_followed_into_a_base_and_with_its_class(release):
    old = release(a=POOL)
    inherited = release(
        a="from . import b\nclass Pool(b.Base): ...", b=POOL.replace("Pool", "Base")
    )
    drift = _trace("vllm.a:Pool.take", old, inherited)
    assert (drift.kind, drift.now) == ("unchanged", "vllm.b:Base.take")
    assert _trace("vllm.a:Pool.take", old, release(b=POOL)).now == "vllm.b:Pool.take"
    elsewhere = release(a="class Pool: ...\n" + POOL.replace("Pool", "Queue"))
    assert _trace("vllm.a:Pool.take", old, elsewhere).kind == "removed"


def test_a_method_is_found_where_python_finds_it_in_a_diamond(release):
    code = POOL + "class A(Pool): ...\nclass B(Pool): ...\nclass C(A, B): ..."
    new = code.replace("B(Pool): ...", "B(Pool):\n def take(self, blocks, owner): ...")
    drift = _trace("vllm.a:C.take", release(a=code), release(a=new))
    assert (drift.kind, drift.now) == ("signature", "vllm.a:B.take")


@pytest.mark.parametrize(
    ("name", "listed", "reachable"),
    [
        ("_plan", "", False),
        ("plan", "__all__ = ['other']", False),
        ("_plan", "__all__ = ['_plan']", True),
        ("plan", "__all__ = []\n__all__ += ['plan']", True),
    ],
)
def test_a_star_import_brings_only_what_is_exported(release, name, listed, reachable):
    code = PLAN.replace("plan", name)
    new = release(a="from .b import *", b=code + listed)
    drift = _trace(f"vllm.a:{name}", release(a=code), new)
    assert (drift.kind, drift.reachable) == ("moved", reachable)


def test_a_dataclass_has_its_fields_and_its_bases_for_a_signature(release):
    code = "class Base:\n size: int\nclass Spec(Base):\n heads: int\n dtype: str"
    for changed in (
        code.replace("size", "page"),
        code.replace(" heads: int\n", "") + "\n heads: int",
    ):
        assert _trace("vllm.a:Spec", release(a=code), release(a=changed)).kind == "signature"


def test_a_successor_is_new_and_alike(release):
    kept = PLAN.replace("plan", "plan_again")
    new = release(a=kept + PLAN.replace("plan", "plan_pages") + STRANGER.replace("plan", "walk"))
    assert _trace("vllm.a:plan", release(a=PLAN + kept), new).successors == ["vllm.a:plan_pages"]
    renamed = release(a=POOL.replace("take", "take_blocks"))
    successors = _trace("vllm.a:Pool.take", release(a=POOL), renamed).successors
    assert successors == ["vllm.a:Pool.take_blocks"]


@pytest.mark.parametrize(
    ("symbol", "code", "used"),
    [
        ("plan", "def f():\n from vllm.a import plan as p\n return p(1, 2)", True),
        ("plan", "import vllm.a\nvllm.a.plan(1, 2)", True),
        ("plan", "from . import a\nSTEPS = [a.plan]", True),
        ("plan", "from vllm.a import plan  # plan(1, 2)\n__all__ = ['plan']", False),
        ("plan", "def f(layer):\n layer.plan(1, 2)", False),
        ("plan", STRANGER + "plan(1)", False),
        ("Pool.take", "def f(pool):\n pool.take(1)", True),
        ("Pool.take", "rpc('take')", True),
        ("Pool.take", "class Sub(Pool):\n def take(self):\n  super().take()  # x.take()", False),
        ("Pool.__init__", "from .a import Pool\nPool()", True),
        ("Pool.__init__", "other.__init__()", False),
    ],
)
def test_a_use_is_told_from_a_mention(release, symbol, code, used):
    vllm = release(a=f"{PLAN}    plan(0, 0)\n{POOL}    def __init__(self): ...", user=code)
    assert is_used(vllm, vllm.find(f"vllm.a:{symbol}")) == used


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("vllm.cache:plans", "Did you mean vllm.cache:plan?"),
        ("vllm.cahce:plan", "Did you mean vllm.cache:plan?"),
        ("vllm.cache.plan", "Did you mean vllm.cache:plan?"),
        ("Pool.take", "Did you mean vllm.cache:Pool.take?"),
        ("vllm.cache:Pool.tak", "Did you mean vllm.cache:Pool.take?"),
        ("vllm.cache:later", "It is new in"),
        ("vllm.cache", "is a module. Name a symbol in it, as vllm.cache:NAME."),
        ("zzz", "Name it as module:qualname."),
    ],
)
def test_a_mistyped_symbol_gets_the_nearest(release, typed, expected):
    old, new = release(cache=PLAN + POOL), release(cache="later = 1")
    assert expected in str(unknown_symbol(typed, old, new))


def test_the_command_shows_a_diff_of_code_alone(release):
    old = release(a=PLAN).source.path
    new = release(a=PLAN.replace("// pages", "/ pages  # exact")).source.path

    def drift(to, *flags, symbol="vllm.a:plan"):
        return command("drift", symbol, "--from", old, "--to", to, *flags)

    result = drift(new)
    assert (result.returncode, result.stdout.split()[0]) == (1, "body")
    assert result.stdout.endswith("-    return memory // pages\n    +    return memory / pages\n")
    same = drift(old, "--json")
    assert (same.returncode, json.loads(same.stdout)["kind"]) == (0, "unchanged")
    assert "vllm/a.py in" in refusal(drift(release(a="def (").source.path))
    assert "Did you mean vllm.a:plan?" in refusal(drift(new, symbol="plan"))
    assert drift(new, symbol="../a:b:c").returncode == 2
