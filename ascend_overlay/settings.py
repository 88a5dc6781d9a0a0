"""Reads and validates the overlay's environment variables."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass

from ascend_overlay.errors import OverlayError, nearest

SWITCH = "ASCEND_OVERLAY"
DEVICE = "ASCEND_OVERLAY_DEVICE"
SKIP = "ASCEND_OVERLAY_SKIP"
ASSUME_VLLM = "ASCEND_OVERLAY_ASSUME_VLLM"
BIND_CORES = "ASCEND_OVERLAY_BIND_CORES"
EXCHANGE = "ASCEND_OVERLAY_EXCHANGE"
PEER_TIMEOUT = "ASCEND_OVERLAY_PEER_TIMEOUT"
_SUFFIXES = (
    *("DEVICE", "SKIP", "ASSUME_VLLM", "BIND_CORES", "EXCHANGE", "PEER_TIMEOUT"),
    *("SIM_MEMORY_GIB", "SIM_MISSING_OPS", "SIM_WRONG_OPS"),
)

ON = ("1", "true", "yes", "on")
OFF = ("", "0", "false", "no", "off")  # ascend_overlay.pth repeats these
DEVICES = ("auto", "npu", "cpu", "sim-310p", "sim-a2")
EXCHANGES = ALL_GATHER, ALL_TO_ALL, DISPATCH = "all-gather", "all-to-all", "dispatch"
# A false alarm stops the whole deployment, and a call that holds the GIL silences a process.
_DEFAULT_PEER_TIMEOUT, _MIN_PEER_TIMEOUT = 60, 3


@dataclass(frozen=True)
class OverlaySettings:
    device: str
    skip: frozenset[str]
    assume_vllm: str | None
    bind_cores: bool
    exchanges: tuple[str, ...]  # to try for a mixture of experts. If empty, the overlay chooses.
    peer_timeout: int  # seconds


def is_switched_on(environ: Mapping[str, str] = os.environ) -> bool:
    value = environ.get(SWITCH, "").strip().lower()
    if value not in ON + OFF:
        raise OverlayError(
            f"{SWITCH}={environ[SWITCH]!r} is neither on nor off.",
            fix=f"Set it to one of {', '.join(ON)}; or, for stock vLLM, unset it or use one of "
            f"{', '.join(OFF[1:])}.",
        )
    return value in ON


def read_settings(environ: Mapping[str, str] = os.environ) -> OverlaySettings:
    _refuse_mistyped_names(environ)
    skip = (name.strip().lower() for name in environ.get(SKIP, "").split(","))
    return OverlaySettings(
        device=_read_device(environ),
        skip=frozenset(filter(None, skip)),
        assume_vllm=environ.get(ASSUME_VLLM, "").strip() or None,
        bind_cores=_read_bind_cores(environ),
        exchanges=_read_exchanges(environ),
        peer_timeout=_read_peer_timeout(environ),
    )


def _read_peer_timeout(environ: Mapping[str, str]) -> int:
    value = environ.get(PEER_TIMEOUT, "").strip() or str(_DEFAULT_PEER_TIMEOUT)
    if not value.isdecimal() or int(value) < _MIN_PEER_TIMEOUT:
        raise OverlayError(
            f"{PEER_TIMEOUT}={environ[PEER_TIMEOUT]!r} is not a whole number of seconds from "
            f"{_MIN_PEER_TIMEOUT} up.",
            fix=f"Set it to one, or unset it for {_DEFAULT_PEER_TIMEOUT}.",
        )
    return int(value)


def _read_exchanges(environ: Mapping[str, str]) -> tuple[str, ...]:
    names = {name.strip().lower() for name in environ.get(EXCHANGE, "").split(",")} - {""}
    if not names <= set(EXCHANGES):
        raise OverlayError(
            f"{EXCHANGE}={environ[EXCHANGE]!r} is unknown.",
            fix=f"Unset it, or list some of {', '.join(EXCHANGES)}, with commas between them.",
        )
    return tuple(sorted(names))


def _read_bind_cores(environ: Mapping[str, str]) -> bool:
    value = environ.get(BIND_CORES, "").strip().lower() or ON[0]
    if value not in ON + OFF:
        raise OverlayError(
            f"{BIND_CORES}={environ[BIND_CORES]!r} is neither on nor off.",
            fix="Unset it, or set it to 0 to leave the workers unbound.",
        )
    return value in ON


def _read_device(environ: Mapping[str, str]) -> str:
    device = environ.get(DEVICE, "").strip().lower() or "auto"
    if device in DEVICES:
        return device
    raise OverlayError(
        f"{DEVICE}={environ[DEVICE]!r} is unknown.",
        fix=f"{nearest(device, DEVICES)} Use one of {', '.join(DEVICES)}.".lstrip(),
    )


def _refuse_mistyped_names(environ: Mapping[str, str]) -> None:
    # Only near misses: Kubernetes gives every pod ASCEND_OVERLAY_PORT and the like when a
    # service has our name.
    for name in environ:
        suffix = name.removeprefix(f"{SWITCH}_")
        if suffix == name or suffix in _SUFFIXES:
            continue
        if meant := difflib.get_close_matches(suffix.upper(), _SUFFIXES, n=1, cutoff=0.7):
            raise OverlayError(
                f"{name} is not a setting.",
                fix=f"Did you mean {SWITCH}_{meant[0]}? Rename or unset it.",
            )
