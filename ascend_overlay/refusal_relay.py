"""Carries a start-up error from the engine's process to the one that the user is watching.

vLLM would print a traceback in each, and raise only "Engine core initialization failed".
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ascend_overlay.errors import OverlayError

_VARIABLE = "_ASCEND_OVERLAY_REFUSAL_FILE"


@contextmanager
def receiving() -> Iterator[None]:
    """Raise a child's start-up error here. Wrap starting the children and waiting for them."""
    with tempfile.NamedTemporaryFile(prefix="ascend-overlay-") as file:
        os.environ[_VARIABLE] = file.name
        try:
            yield
        except RuntimeError:
            if message := file.read().decode():
                raise OverlayError(message) from None
            raise
        finally:
            os.environ.pop(_VARIABLE, None)


@contextmanager
def sending() -> Iterator[None]:
    """Send an error in a child's start-up to the parent. With none receiving, raise it as usual."""
    try:
        yield
    except Exception as error:
        if not (path := Path(os.environ.get(_VARIABLE, ""))).is_file():
            raise
        if not path.stat().st_size:  # otherwise it follows from another worker's refusal
            if not isinstance(error, OverlayError):
                raise
            path.write_bytes(str(error).encode())
        raise SystemExit(1) from None
