"""Lets the offline LLM class fork its engine after the caller has used torch.

GNU OpenMP's threads do not survive a fork, yet the child waits for them at its first parallel
operator, forever. Stopping them first is harmless: each side starts its own when next needed.
"""

import ctypes
import os

import torch  # noqa: F401  (loads the OpenMP library)

_SOFT_PAUSE = 1


def stop_openmp_before_forks() -> None:
    """Register a hook that stops OpenMP's threads before each fork."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))
