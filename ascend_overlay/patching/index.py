"""Loads the patch index, and chooses the patches for one process."""

from collections.abc import Collection, Iterable, Sequence
from importlib import import_module

from ascend_overlay.errors import OverlayError, nearest
from ascend_overlay.patching.record import Patch
from ascend_overlay.settings import SKIP

_PACKAGE = "ascend_overlay.patches"


def load_index() -> list[Patch]:
    return _load(import_module(_PACKAGE).INDEX)


def load_early_patches() -> list[Patch]:
    """Those of the index that are armed when torch is imported."""
    return _load(import_module(_PACKAGE).EARLY)


def _load(names: Iterable[str]) -> list[Patch]:
    return [import_module(f"{_PACKAGE}.{name}").PATCH for name in names]


def find(index: Sequence[Patch], patch_id: str) -> Patch:
    for patch in index:
        if patch.id == patch_id:
            return patch
    raise OverlayError(
        f"There is no patch {patch_id!r}.{nearest(patch_id, (patch.id for patch in index))} "
        "`ascend-overlay list-patches` shows them all."
    )


def select(index: Sequence[Patch], release: str, skip: Collection[str]) -> list[Patch]:
    check_skips(index, skip)
    chosen = [p for p in index if p.covers(release) and p.fits_installation() and p.id not in skip]
    _check_one_owner(chosen)
    return chosen


def check_skips(index: Sequence[Patch], skip: Collection[str]) -> None:
    for patch_id in sorted(skip):
        try:
            patch = find(index, patch_id)
        except OverlayError as error:
            raise OverlayError(f"{SKIP}: {error}") from None
        if patch.indispensable:
            raise OverlayError(
                f"{SKIP}: {patch_id} is indispensable. {patch.reason} Take it out of {SKIP}."
            )


def _check_one_owner(patches: Iterable[Patch]) -> None:
    owners: dict[str, Patch] = {}
    for patch in patches:
        for target in patch.targets:
            owner = owners.setdefault(target, patch)
            if owner is not patch:
                raise OverlayError(
                    f"Patches {owner.id} and {patch.id} both change {target}. Merge or drop one."
                )
