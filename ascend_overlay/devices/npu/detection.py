"""Detects which Ascend chip this host has, without importing torch_npu in this process.

Asking initialises the runtime, which a forked child could not use again, so a subprocess asks.
"""

import json
import subprocess
import sys
from typing import NamedTuple

from ascend_overlay.errors import OverlayError

_TIMEOUT_SECONDS = 300

# By SoC version.
CHIPS = {"310p": [*range(200, 206)], "a2": [*range(220, 226), *range(250, 257)]}


class Card(NamedTuple):
    """Holds the first card's SoC version and name, and the number of cards."""

    soc_version: int
    name: str
    count: int  # type: ignore[assignment]


def chip_of(soc_version: int, name: str) -> str:
    """Return the key in CHIPS for a SoC version, or raise a start-up error."""
    for chip, versions in CHIPS.items():
        if soc_version in versions:
            return chip
    raise OverlayError(
        f"The card is an {name} (SoC version {soc_version}), which is not supported. Use a 310P, "
        "an A2 (910B) or an A3, or set ASCEND_OVERLAY_DEVICE=cpu."
    )


def detect_card() -> Card:
    """Ask torch_npu for the card in a subprocess, or raise a start-up error."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import _report; _report()"]
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise _unusable(f"torch_npu did not answer in {_TIMEOUT_SECONDS} s") from None
    # CANN writes to standard output too.
    for line in child.stdout.splitlines():
        if line.startswith(__name__):
            answer = json.loads(line.removeprefix(__name__))
            if isinstance(answer, str):
                raise _unusable(answer)
            return Card(*answer)
    last_line = child.stderr.strip().rpartition("\n")[2]
    raise _unusable(f"loading torch_npu ended its process with {child.returncode}: {last_line}")


def _unusable(cause: str) -> OverlayError:
    return OverlayError(
        f"The NPU cannot be used: {cause.rstrip('.')}.",
        fix="`ascend-overlay doctor` says what is missing. To do without a card, set "
        "ASCEND_OVERLAY_DEVICE to cpu, sim-310p or sim-a2.",
    )


def _report() -> None:
    """Print the answer as JSON, on a line that the parent recognises. Runs in the subprocess."""
    print(f"\n{__name__}{json.dumps(_ask())}", flush=True)


def _ask() -> Card | str:
    """Return the card, or the reason why there is none to use."""
    from ascend_overlay.patching.early import prepare

    prepare()
    try:
        import torch  # noqa: F401  (torch_npu expects it to be loaded)
        import torch_npu

        if not (count := torch_npu.npu.device_count()):
            return "torch_npu sees no card"
        return Card(
            soc_version=torch_npu.npu.get_soc_version(),
            name=torch_npu.npu.get_device_name(0),
            count=count,
        )
    except Exception as error:
        summary = " ".join(str(error).split())
        return f"torch_npu does not load ({type(error).__name__}: {summary})"
