"""The Patch record and the machinery that applies it, on small modules made for the purpose."""

import importlib
import sys
import textwrap

import pytest

from ascend_overlay import import_hooks
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.apply import Patcher
from ascend_overlay.patching.index import select
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def make_patch(targets, **changes):
    fields = {
        "id": "example",
        "family": Family.PLATFORM,
        "kind": Kind.WRAP,
        "versions": ">=1",
        "reason": "A reason.",
        "remove_when": "A condition.",
        "upstream": Upstream(UpstreamState.NOT_REPORTED, "A detail."),
        "probe": lambda: Evidence(True, "evidence"),
    }
    return Patch(targets=targets, **fields | changes)


def plus_one(original):
    return lambda *args: original(*args) + 1


@pytest.fixture
def write_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(import_hooks, "_after", {})

    def write(**modules):
        for name, code in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        importlib.invalidate_caches()

    yield write
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("imported_before", [False, True])
def test_importers_by_value_are_reached_even_in_a_cycle(write_modules, imported_before):
    write_modules(
        owner="def f(): return 1\nFLAG = True\nimport user",
        user="from owner import FLAG, f, f as alias\nOTHER = True",
    )
    if imported_before:
        importlib.import_module("owner")
    patcher = Patcher([make_patch({"owner:f": plus_one, "owner:FLAG": lambda _: False})])
    patcher.arm()
    patcher.arm()
    assert bool(patcher.applied()) == imported_before
    owner, user = importlib.import_module("owner"), importlib.import_module("user")
    assert (owner.f(), user.f(), user.alias()) == (2, 2, 2)
    assert (user.FLAG, user.OTHER) == (False, True)
    assert patcher.applied() == patcher.patches
    assert type(owner.__spec__.loader).__name__ == "SourceFileLoader"
    assert importlib.reload(owner).f() == 2


def test_each_kind_of_method_keeps_its_binding(write_modules):
    write_modules(
        owner="""
        class C:
            def plain(self): return 1
            @staticmethod
            def static(): return 1
            @classmethod
            def of_class(cls): return 1
        """
    )
    names = "plain", "static", "of_class"
    Patcher([make_patch({f"owner:C.{name}": plus_one for name in names})]).arm()
    instance = importlib.import_module("owner").C()
    assert [getattr(instance, name)() for name in names] == [2, 2, 2]


def test_a_patch_that_cannot_apply_stops_the_import_every_time(write_modules):
    write_modules(owner="def f(): return 1")
    patcher = Patcher([make_patch({"owner:f": plus_one, "owner:gone": plus_one})])
    patcher.arm()
    for attempt in (lambda: importlib.import_module("owner"), patcher.apply_all) * 2:
        with pytest.raises(OverlayError, match="Patch example cannot be applied to owner:gone"):
            attempt()
        assert "owner" not in sys.modules
        assert patcher.applied() == []


def test_one_target_has_one_owner_on_a_release():
    old = make_patch({"owner:f": plus_one}, id="old", versions="<3")
    new = make_patch({"owner:f": plus_one}, id="new", versions=">=2")
    assert select([old, new], "3.0.0", skip=()) == [new]
    with pytest.raises(OverlayError, match="old and new both change owner:f"):
        select([old, new], "2.0.0", skip=())


@pytest.mark.parametrize(("target", "alias"), [("f", "g"), ("C.m", "D.m")])
def test_a_re_export_hides_no_second_owner(write_modules, target, alias):
    write_modules(
        owner="def f(): return 1\nclass C:\n def m(self): return 1",
        user="from owner import f as g, C as D",
    )
    second = make_patch(
        {f"user:{alias}": plus_one}, id="second", package="theirs", kind=Kind.REPLACE
    )
    Patcher([make_patch({f"owner:{target}": plus_one}), second]).arm()
    with pytest.raises(OverlayError, match=r"example and second \(of theirs\) both change"):
        importlib.import_module("user")


def appending(word):
    return lambda original: lambda *args: [*original(*args), word]


@pytest.mark.parametrize("imported_before", [False, True])
@pytest.mark.parametrize("kind", [Kind.WRAP, Kind.REPLACE])
@pytest.mark.parametrize("owner", ["ascend-overlay", "z-site"])
def test_the_wraps_of_sites_go_around_the_owner_in_order(
    write_modules, imported_before, kind, owner
):
    write_modules(
        owner="def f(): return []\nclass C:\n def m(self): return []",
        user="from owner import f, f as g",
    )
    if imported_before:
        importlib.import_module("user")

    def patch(word, **fields):
        return make_patch(dict.fromkeys(["owner:f", "owner:C.m"], appending(word)), **fields)

    index = [
        patch("a", id="a", package="a-site"),
        patch("b", id="b", package="b-site"),
        patch("owner", kind=kind if owner == "ascend-overlay" else Kind.REPLACE, package=owner),
        make_patch({"user:g": appending("alias")}, id="alias", package="a-site"),
    ]
    patcher = Patcher(select(index, "1.0", skip=()))
    patcher.arm()
    patcher.apply_all()
    module, user = sys.modules["owner"], sys.modules["user"]
    assert module.f()[:3] == ["owner", "a", "b"]
    assert user.g() == ["owner", "a", "b", "alias"]
    assert module.C().m() == ["owner", "a", "b"]
    assert patcher.applied() == index


MAKERS = """
class Runner:
    def load(self, name):
        self.steps = [name]
        return "loaded"
    @classmethod
    def make(cls): return [cls.__name__]
def make(): return ["made"]
VALUE = 1
"""


def instance_patch(target, function, **fields):
    return make_patch({target: function}, kind=Kind.INSTANCE, **fields)


def test_instance_patches_change_each_object_in_order_inside_a_sites_wrap(write_modules):
    write_modules(owner=MAKERS)

    def note_last(original):
        def load(self, name):
            result = original(self, name)
            self.steps.append("site")
            return result

        return load

    index = [
        make_patch({"owner:Runner.load": note_last}, id="site", package="site"),
        instance_patch("owner:Runner.load[a]", lambda runner: runner.steps.append("a"), id="a"),
        instance_patch("owner:Runner.load[b]", lambda runner: runner.steps.append("b"), id="b"),
        instance_patch("owner:Runner.make[c]", lambda made: made.append("c"), id="c"),
        instance_patch("owner:make[d]", lambda made: made.append("d"), id="d"),
    ]
    Patcher(select(index, "1.0", skip=())).arm()
    owner = importlib.import_module("owner")
    for name in "first", "second":
        runner = owner.Runner()
        assert runner.load(name=name) == "loaded"
        assert runner.steps == [name, "a", "b", "site"]
    assert (owner.Runner.make(), owner.make()) == (["Runner", "c"], ["made", "d"])


def test_an_instance_patch_outlasts_a_sites_replacement_of_its_target(write_modules):
    write_modules(owner=MAKERS)
    theirs = {"owner:make": lambda _: lambda: ["theirs"]}
    index = [
        instance_patch("owner:make[a]", lambda made: made.append("a")),
        make_patch(theirs, id="theirs", package="site", kind=Kind.REPLACE),
    ]
    Patcher(select(index, "1.0", skip=())).arm()
    assert importlib.import_module("owner").make() == ["theirs", "a"]


def test_an_instance_patch_that_does_not_fit_its_object_is_named(write_modules):
    write_modules(owner=MAKERS)
    patch = instance_patch("owner:make[a]", lambda made: made.gone, indispensable=False)
    Patcher([patch]).arm()
    with pytest.raises(OverlayError, match=r"make\[a\]: AttributeError.*SKIP=example"):
        importlib.import_module("owner").make()
    with pytest.raises(OverlayError, match="needs a plain function"):
        Patcher([instance_patch("owner:VALUE[a]", print)]).arm()


@pytest.mark.parametrize(
    ("targets", "changes", "expected"),
    [
        ({}, {}, "targets empty"),
        ({"a:b": plus_one}, {"reason": " "}, "reason empty"),
        ({"a:b": plus_one}, {"upstream": Upstream(UpstreamState.REPORTED, "")}, "upstream empty"),
        ({"a:b": plus_one}, {"id": "Not_an_id"}, "lower-case"),
        ({"a:b": plus_one}, {"versions": "new"}, "Invalid specifier"),
        ({"a:b": plus_one}, {"kind": Kind.REGISTER}, "end in"),
        ({"a:b": plus_one}, {"relies_on": "vllm.a:b"}, "takes a tuple"),
        ({"a:b": plus_one}, {"relies_on": ("torch.a:b",)}, "vLLM's symbols"),
        ({"a:b": plus_one}, {"kind": Kind.INSTANCE}, "end in"),
        ({"a.b": plus_one}, {}, "module:qualname"),
    ],
)
def test_a_patch_must_describe_itself(targets, changes, expected):
    with pytest.raises(ValueError, match=expected):
        make_patch(targets, **changes)
