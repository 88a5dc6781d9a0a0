"""Chooses each kernel by trying it on the device. None is trusted before it has agreed."""

from typing import NamedTuple, cast

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.op import NATIVE, Candidate, K, Op, Outcome, S, Shape
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.errors import OverlayError


class Choice(NamedTuple):
    """Names the kernel that serves a role at some shape."""

    role: str
    name: str
    is_fallback: bool  # whether a better candidate failed its trial


class KernelResolver:
    """Gives layers their kernels. Each operator is confirmed once at each distinct shape."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.warnings: list[str] = []
        self._chosen: dict[tuple[Op, Shape], Candidate] = {}
        self._fallbacks: set[tuple[Op, Shape]] = set()

    def resolve(self, op: Op[S, K], shape: S) -> K:
        """Return the first candidate that agrees with the reference, or raise OverlayError."""
        if (op, shape) not in self._chosen:
            self._chosen[op, shape] = self._choose(op, shape)
        return cast(K, self._chosen[op, shape].kernel)

    def names(self) -> dict[str, str]:
        """Return the chosen kernel of each role. Where shapes got several, "|" joins them."""
        by_role: dict[str, dict[str, None]] = {}
        for (op, _), candidate in self._chosen.items():
            by_role.setdefault(op.role, {})[candidate.name] = None
        return {role: "|".join(names) for role, names in by_role.items()}

    def choices(self) -> list[Choice]:
        """Return each distinct choice."""
        chosen = self._chosen.items()
        return sorted({Choice(key[0].role, x.name, key in self._fallbacks) for key, x in chosen})

    def roles_that_bar_graphs(self) -> list[str]:
        """Return the roles that plain torch serves with numbers that a graph would freeze."""
        native = (op for (op, _), candidate in self._chosen.items() if candidate.name == NATIVE)
        return list(dict.fromkeys(op.role for op in native if not op.native_allows_graphs))

    def _choose(self, op: Op[S, K], shape: S) -> Candidate[K]:
        faults: list[str] = []
        for candidate in op.candidates(self, shape):
            if fault := _find_fault(self.device, op, shape, candidate.kernel):
                faults.append(f"{candidate.name} {fault}")
                continue
            if faults:
                self._fallbacks.add((op, shape))
            warning = f"Using {candidate.name} for {op.role}, because {'; '.join(faults)}."
            if faults and warning not in self.warnings:
                self.warnings.append(warning)
            return candidate
        raise OverlayError(
            f"No {op.role} kernel works on this {self.device.name}: {'; '.join(faults)}. Check "
            "that the driver, CANN, NNAL and torch-npu belong together."
        )


class FirstCandidates:
    """Resolves each operator to its first candidate, with no trial. It must serve no request."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def resolve(self, op: Op[S, K], shape: S) -> K:
        return op.candidates(self, shape)[0].kernel


@torch.inference_mode()
def run_trial(device: Device, op: Op[S, K], shape: S, kernel: K) -> Outcome:
    """Run an operator's trial on one of its kernels."""
    return op.trial(Samples(device, shape.dtype), shape, kernel)


def largest_error(outcome: Outcome) -> float:
    """Return the largest error, relative to its pair's largest expected value.

    NaN and a wrong shape count as infinite.
    """
    errors = [
        (found.cpu().float() - expected).abs().max() / expected.abs().max()
        if found.shape == expected.shape
        else torch.tensor(torch.inf)
        for found, expected in outcome
    ]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


def summary(error: Exception) -> str:
    """Return an error's type and first line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _find_fault(device: Device, op: Op[S, K], shape: S, kernel: K) -> str | None:
    try:
        error = largest_error(run_trial(device, op, shape, kernel))
    except Exception as raised:  # without NNAL an OSError, from CANN a RuntimeError, and so on
        return f"raised {summary(raised)}"
    allowed = op.tolerance(shape)
    return None if error <= allowed else f"is off by {error:.2g} (allowed: {allowed:g})"
