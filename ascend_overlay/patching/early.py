"""Arms the patches that cannot wait for vLLM, as torch may be imported first or alone."""

import os

from ascend_overlay.errors import hide_tracebacks
from ascend_overlay.installation import has_torch_npu
from ascend_overlay.settings import SKIP, read_settings

# The changes in place, as (patch id, target). Shared with the Patcher that follows for vLLM.
APPLIED: set[tuple[str, str]] = set()
_prepared = False


def prepare() -> None:
    """Arm the early patches, before `import torch`. Safe to repeat; needs no ASCEND_OVERLAY.

    From here on torch_npu loads only when it is imported by name, and may do so beside a CUDA
    build of torch.
    """
    global _prepared
    if not _prepared and has_torch_npu():
        _arm()
    _prepared = True


def _arm() -> None:
    from ascend_overlay.patching.apply import Patcher
    from ascend_overlay.patching.index import load_early_patches

    hide_tracebacks()
    # This one setting alone: a mistake in any is reported when vLLM is imported, not torch.
    skip = read_settings({SKIP: os.environ.get(SKIP, "")}).skip
    patches = [p for p in load_early_patches() if p.id not in skip and p.fits_installation()]
    Patcher(patches, APPLIED).arm()
