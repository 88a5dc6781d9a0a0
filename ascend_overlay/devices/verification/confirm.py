"""Chooses each kernel by trying it on the device: none is trusted before it has agreed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Candidate, Kernels
from ascend_overlay.devices.ops import Outcome, Trials
from ascend_overlay.devices.shapes import ModelShape, Scheme
from ascend_overlay.errors import OverlayError

# Of the largest expected value. About ten roundings in a 16-bit type; float32 leaves more room,
# as long sums come out differently in another order.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class Confirmed(NamedTuple):
    kernels: Kernels
    names: dict[str, str]  # by field of Kernels
    warnings: list[str]


@torch.inference_mode()
def confirm_kernels(device: Device, shape: ModelShape) -> Confirmed:
    trials = Trials(device, shape)
    chosen, warnings = {}, []
    for role, candidates in device.candidates(shape).items():
        candidate, faults = _first_sound(candidates, getattr(trials, role), tolerance(shape, role))
        if candidate is None:
            raise OverlayError(
                f"No {role} kernel works on this {device.name}: {'; '.join(faults)}. Check that "
                "the driver, CANN, NNAL and torch-npu belong together."
            )
        chosen[role] = candidate
        if role == "blocks":  # at once, as later candidates read through it
            device.blocks = candidate.kernel
        if faults:
            warnings.append(f"Using {candidate.name} for {role}, because {'; '.join(faults)}.")
    kernels = Kernels(**{role: candidate.kernel for role, candidate in chosen.items()})
    return Confirmed(kernels, {role: chosen[role].name for role in chosen}, warnings)


def tolerance(shape: ModelShape, role: str) -> float:
    """A recurrent state may be coarser than the model's type, and a tie may round either way."""
    if role in (Scheme.STATIC, Scheme.DYNAMIC, Scheme.INT4, Scheme.DYNAMIC_EXPERTS):
        return max(TOLERANCE[shape.dtype], TOLERANCE[torch.float16])
    if shape.recurrent and role.startswith("scan_"):
        return max(TOLERANCE[shape.dtype], TOLERANCE[shape.recurrent.state_dtype])
    return TOLERANCE[shape.dtype]


def largest_error(outcome: Outcome) -> float:
    """Relative to each pair's largest expected value. NaN and a wrong shape count as infinite."""
    errors = [
        (found.cpu().float() - expected).abs().max() / expected.abs().max()
        if found.shape == expected.shape
        else torch.tensor(torch.inf)
        for found, expected in outcome
    ]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _first_sound(
    candidates: Sequence[Candidate], trial: Callable[..., Outcome], allowed: float
) -> tuple[Candidate | None, list[str]]:
    faults: list[str] = []
    for candidate in candidates:
        try:
            error = largest_error(trial(candidate.kernel))
        except Exception as raised:  # without NNAL an OSError, from CANN a RuntimeError, and so on
            faults.append(f"{candidate.name} raised {summary(raised)}")
            continue
        if error <= allowed:
            return candidate, faults
        faults.append(f"{candidate.name} is off by {error:.2g} (allowed: {allowed:g})")
    return None, faults
