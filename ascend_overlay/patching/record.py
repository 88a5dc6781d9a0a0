"""Defines the record by which a patch describes itself."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

OWN_PACKAGE = "ascend-overlay"
_ID = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_TARGET = re.compile(r"(?P<module>[\w.]+):(?P<qualname>[\w.]+)(\[(?P<name>[\w.-]+)\])?")
_VLLM_SYMBOL = re.compile(r"vllm(\.\w+)*:\w+(\.\w+)*")


class Family(StrEnum):
    PLATFORM = "platform"
    RUNNER_310P = "runner-310p"
    WEIGHT_REMAPPING = "weight-remapping"
    KV_CACHE_UTILS = "kv-cache-utils"
    BIND_KV_CACHE = "bind-kv-cache"
    KV_CACHE_COORDINATOR = "kv-cache-coordinator"
    CONNECTORS = "connectors"


class Kind(StrEnum):
    WRAP = "wrap"  # the replacement calls the original
    REPLACE = "replace"  # it does not
    REGISTER = "register"  # through a public hook; none of vLLM's code is overwritten
    PRECEDE = "precede"  # runs before a submodule is loaded
    INSTANCE = "instance"  # changes an object that its target has made

    @property
    def overwrites_target(self) -> bool:
        """Whether it takes effect only where vLLM calls or reads the target."""
        return self in (Kind.WRAP, Kind.REPLACE, Kind.INSTANCE)


class UpstreamState(StrEnum):
    NOT_REPORTED = "not-reported"
    REPORTED = "reported"
    FIXED = "fixed"
    OUT_OF_TREE = "out-of-tree"  # upstream expects a platform to bring this itself


class Upstream(NamedTuple):
    state: UpstreamState
    detail: str  # a link where one is known, otherwise the reason for the state

    def __str__(self) -> str:
        return f"{self.state}: {self.detail}"


class Evidence(NamedTuple):
    """A probe's answer."""

    needed: bool
    detail: str


class Target(NamedTuple):
    """A parsed `module:qualname`, with the `[name]` that tells apart the patches that share it.

    In a registration that is the name registered, and in an instance patch the part changed.
    """

    module: str
    qualname: str
    name: str | None

    @classmethod
    def parse(cls, text: str) -> "Target":
        match = _TARGET.fullmatch(text)
        if match is None:
            raise ValueError(f"{text!r} is not of the form module:qualname or module:hook[name]")
        return cls(match["module"], match["qualname"], match["name"])

    @property
    def symbol(self) -> str:
        return f"{self.module}:{self.qualname}"


@dataclass(frozen=True, kw_only=True)
class Patch:
    """One change to vLLM.

    Each of `targets` maps to a function that is given the object found there. It returns the
    replacement or, in a registration, uses the object to register. It runs while the target's
    module is being imported, so it must leave other vLLM imports until the replacement is called.
    The target of a `precede` patch is `package:submodule`, and its function is given the spec.

    The target of an `instance` patch is the method or function that makes an object. The patch's
    function runs after each call, and changes the method's `self` or the function's result.
    """

    id: str
    family: Family | str  # another package may name its own
    kind: Kind
    targets: Mapping[str, Callable[[Any], Any]]
    versions: str
    reason: str  # what a user would see without the patch
    remove_when: str
    upstream: Upstream
    probe: Callable[[], Evidence]  # on stock vLLM: is the patch still needed?
    # vLLM symbols that it uses on objects, where no import shows them. The gate fingerprints them.
    relies_on: tuple[str, ...] = ()
    indispensable: bool = True  # ASCEND_OVERLAY_SKIP refuses it
    only_if: Callable[[], bool] | None = None  # is what it mends installed? Imports nothing.
    called_from_outside: bool = False  # users call its targets, so `check` seeks no caller in vLLM
    # The index fills in these two.
    package: str = OWN_PACKAGE
    module: str = __name__

    def __post_init__(self) -> None:
        for field, name in ("id", self.id), ("family", self.family):
            if not _ID.fullmatch(name):
                raise ValueError(
                    f"patch {field} {name!r} is not lower-case words joined by hyphens"
                )
        if not isinstance(self.kind, Kind):
            raise ValueError(f"patch {self.id}: its kind {self.kind!r} is not a member of Kind")
        if not all(map(callable, [self.probe, *self.targets.values()])):
            raise ValueError(f"patch {self.id}: its probe and each target need a function")
        texts = {name: getattr(self, name) for name in ("versions", "reason", "remove_when")}
        texts |= {"upstream": self.upstream.detail, "targets": "".join(self.targets)}
        if empty := [name for name, text in texts.items() if not text.strip()]:
            raise ValueError(f"patch {self.id} leaves {', '.join(empty)} empty")
        SpecifierSet(self.versions)
        needs_name = self.kind in (Kind.REGISTER, Kind.INSTANCE)
        for target in self.targets:
            if (Target.parse(target).name is not None) != needs_name:
                raise ValueError(
                    f"patch {self.id}: the targets of register and instance patches, and only "
                    "theirs, end in [name]"
                )
        if isinstance(self.relies_on, str) or not all(map(_VLLM_SYMBOL.fullmatch, self.relies_on)):
            raise ValueError(
                f"patch {self.id}: relies_on takes a tuple of vLLM's symbols, such as "
                f"('vllm.v1.request:Request._all_token_ids',), not {self.relies_on!r}"
            )

    @property
    def file(self) -> Path:
        return Path(str(sys.modules[self.module].__file__)).resolve()

    @property
    def package_folder(self) -> Path:
        return Path(next(iter(sys.modules[self.module.split(".")[0]].__path__)))

    @property
    def label(self) -> str:
        """The patch's id, with its package if that is not the overlay."""
        return self.id if self.package == OWN_PACKAGE else f"{self.id} (of {self.package})"

    @property
    def is_site_wrap(self) -> bool:
        """Whether it is another package's `wrap` patch, which may share its targets."""
        return self.kind is Kind.WRAP and self.package != OWN_PACKAGE

    def covers(self, release: str) -> bool:
        return SpecifierSet(self.versions).contains(release, prereleases=True)

    def fits_installation(self) -> bool:
        return self.only_if is None or self.only_if()

    def vllm_symbols(self) -> list[str]:
        """Return the targets that lie in vLLM itself, which the version gates fingerprint."""
        targets = map(Target.parse, self.targets)
        return [target.symbol for target in targets if target.module.split(".")[0] == "vllm"]

    def watched_symbols(self) -> list[str]:
        """Return every vLLM symbol that it names: its targets, and what it relies on."""
        return [*self.vllm_symbols(), *self.relies_on]
