"""Loads the patches that other installed packages declare through an entry point."""

import sys
from dataclasses import replace
from importlib import metadata

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Patch

GROUP = "ascend_overlay.patches"


def load_package_patches() -> list[Patch]:
    """Return other packages' patches, sorted by package, family and id on every host."""
    patches = [_load(entry) for entry in metadata.entry_points(group=GROUP)]
    return sorted(patches, key=lambda patch: (patch.package, patch.family, patch.id))


def _load(entry: metadata.EntryPoint) -> Patch:
    package = entry.dist.name if entry.dist else entry.module

    def refusal(problem: str) -> OverlayError:
        return OverlayError(
            f"The package {package} declares the patch {entry.name} = {entry.value}, which "
            f"{problem}.",
            fix=f"Correct the package, or run `pip uninstall {package}`.",
        )

    before = set(sys.modules)
    try:
        patch = entry.load()
    except Exception as error:
        raise refusal(f"does not load ({type(error).__name__}: {error})") from error
    if early := {"torch", "vllm"} & {name.split(".")[0] for name in sys.modules.keys() - before}:
        raise refusal(f"imports {' and '.join(sorted(early))} outside its functions")
    if not isinstance(patch, Patch):
        raise refusal(f"is a {type(patch).__name__}, not an ascend_overlay.api.Patch")
    if not hasattr(sys.modules[entry.module.split(".")[0]], "__path__"):
        raise refusal("lies in a lone module, where gate records need a package's folder")
    return replace(patch, package=package, module=entry.module)
