"""Loads the patch index, and chooses the patches for one process."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from importlib import import_module

from ascend_overlay.errors import OverlayError, nearest
from ascend_overlay.patching.packages import load_package_patches
from ascend_overlay.patching.record import Patch
from ascend_overlay.settings import SKIP

_PACKAGE = "ascend_overlay.patches"


def load_index() -> list[Patch]:
    """Return the overlay's own patches, then those of other installed packages."""
    index = [*_load(import_module(_PACKAGE).INDEX), *load_package_patches()]
    by_id: dict[str, Patch] = {}
    for patch in index:
        if (first := by_id.setdefault(patch.id, patch)) is not patch:
            raise OverlayError(
                f"{first.package} and {patch.package} both declare a patch {patch.id}.",
                fix="Rename one.",
            )
    return index


def load_early_patches() -> list[Patch]:
    """Return the patches that are armed when torch is imported."""
    return _load(import_module(_PACKAGE).EARLY)


def _load(names: Iterable[str]) -> list[Patch]:
    modules = (import_module(f"{_PACKAGE}.{name}") for name in names)
    return [replace(module.PATCH, module=module.__name__) for module in modules]


def find(index: Sequence[Patch], patch_id: str) -> Patch:
    for patch in index:
        if patch.id == patch_id:
            return patch
    suggestion = nearest(patch_id, (patch.id for patch in index))
    raise OverlayError(
        f"There is no patch {patch_id!r}.",
        fix=f"{suggestion} `ascend-overlay list-patches` shows them all.".lstrip(),
    )


def patches_of(index: Sequence[Patch], package: str) -> list[Patch]:
    from packaging.utils import canonicalize_name  # slow to import, and no server needs it

    if found := [p for p in index if canonicalize_name(p.package) == canonicalize_name(package)]:
        return found
    known = sorted({patch.package for patch in index})
    raise OverlayError(
        f"No installed package {package!r} declares a patch. These do: {', '.join(known)}."
    )


def select(index: Sequence[Patch], release: str, skip: Collection[str]) -> list[Patch]:
    check_skips(index, skip)
    chosen = [p for p in index if p.covers(release) and p.fits_installation() and p.id not in skip]
    check_one_owner(chosen)
    return chosen


def check_skips(index: Sequence[Patch], skip: Collection[str]) -> None:
    for patch_id in sorted(skip):
        try:
            patch = find(index, patch_id)
        except OverlayError as error:
            raise OverlayError(f"{SKIP}: {error.problem}", fix=error.fix) from None
        if patch.indispensable:
            raise OverlayError(
                f"{SKIP}: {patch_id} is indispensable.",
                fix=f"{patch.reason} Take it out of {SKIP}.",
            )


def check_one_owner(patches: Iterable[Patch]) -> None:
    """Refuse two patches of one target. A site's wrap owns none, as it goes around the owner."""
    owners: dict[str, Patch] = {}
    for patch in patches:
        if patch.is_site_wrap:
            continue
        for target in patch.targets:
            owner = owners.setdefault(target, patch)
            if owner is not patch:
                raise two_owners(owner, patch, target)


def two_owners(first: Patch, second: Patch, target: str) -> OverlayError:
    return OverlayError(
        f"Patches {first.label} and {second.label} both change {target}. Merge or drop one. "
        "Only another package's `wrap` patch may share a target."
    )
