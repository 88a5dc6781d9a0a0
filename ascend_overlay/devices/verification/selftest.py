"""Every candidate of every kernel, over a range of shapes, on the chosen device."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Candidate
from ascend_overlay.devices.ops import Trials
from ascend_overlay.devices.selection import current_selection
from ascend_overlay.devices.shapes import (
    EncoderShape,
    ExpertShape,
    IndexerShape,
    MambaShape,
    MLAShape,
    ModelShape,
    Scheme,
)
from ascend_overlay.devices.verification.confirm import largest_error, tolerance
from ascend_overlay.errors import OverlayError


def _wanted_shapes(dtype: torch.dtype) -> list[ModelShape]:
    # Hidden size, intermediate size, heads, KV heads, head size, block size.
    deepseek = ModelShape(dtype, 7168, 2304, 16, 16, 192, 128, False, latent=MLAShape(512, 64))
    delta = MambaShape(16, 32, 128, 128, 4, True, dtype)
    mamba = MambaShape(1, 48, 128, 64, 4, False, torch.float32)
    return [
        ModelShape(dtype, 576, 1536, 9, 3, 64, 128, window=512, encoder=EncoderShape(12, 32)),
        ModelShape(dtype, 896, 4864, 14, 2, 64, 16, recurrent=mamba, schemes=frozenset(Scheme)),
        ModelShape(dtype, 2560, 6912, 4, 4, 80, 128, encoder=EncoderShape(16, 80)),
        ModelShape(dtype, 4096, 12288, 32, 8, 128, 128, experts=ExpertShape(128, 8, 768)),
        ModelShape(dtype, 1024, 1000, 4, 1, 128, 32, window=4096, int8_cache=True),
        ModelShape(dtype, 2304, 9216, 8, 4, 256, 64, recurrent=delta),
        replace(deepseek, experts=ExpertShape(16, 8, 2048, use_ep=True)),
        replace(deepseek, indexer=IndexerShape(64, 128, 2048), int8_cache=True),
    ]


def shapes_for(device: Device) -> Iterator[ModelShape]:
    """A block size that the device refuses gives way to its default."""
    for dtype in device.dtypes:
        for wanted in _wanted_shapes(dtype):
            wanted = replace(wanted, int8_cache=wanted.int8_cache and device.has_int8_cache)
            usual = replace(wanted, block_size=device.default_block_size(wanted.head_size))
            yield from [shape for shape in (wanted, usual) if _accepts(device, shape)][:1]


def _accepts(device: Device, shape: ModelShape) -> bool:
    if shape.latent and not device.has_latent_cache:
        return False
    try:
        device.check_shape(shape)
    except OverlayError:
        return False
    return True


class Case(NamedTuple):
    shape: ModelShape
    role: str
    candidate: Candidate

    def describe(self) -> dict[str, Any]:
        sizes = {field.name: getattr(self.shape, field.name) for field in fields(self.shape)}
        return {
            "name": self.candidate.name,
            "role": self.role,
            "shape": {name: _plain(size) for name, size in sizes.items() if size is not None},
            "documented": self.candidate.documented,
            "tolerance": tolerance(self.shape, self.role),
        }


def _plain(value: Any) -> object:
    if isinstance(value, frozenset):
        return " ".join(sorted(value))
    if isinstance(value, tuple):
        return " ".join(str(_plain(part)) for part in value)
    return value if isinstance(value, int | float) else str(value).removeprefix("torch.")


class Selftest:
    """Opens the first visible card. Every process lists the same cases, in the same order."""

    def __init__(self) -> None:
        self._device, self._label = current_selection()
        self._device.open(0)
        with torch.inference_mode():
            self.cases = [
                Case(shape, role, candidate)
                for shape in shapes_for(self._device)
                for role, candidates in self._device.candidates(shape).items()
                for candidate in candidates
            ]

    def describe_device(self) -> dict[str, str]:
        name_of = getattr(torch.get_device_module(self._device.torch_type), "get_device_name", None)
        return {
            "device": self._label.split()[0],
            "description": self._label,
            "chip": name_of(0) if name_of else self._device.name,
        }

    @torch.inference_mode()
    def measure(self, case: Case) -> float:
        # New trials each time, so that a case's inputs do not depend on what ran before it.
        trial = getattr(Trials(self._device, case.shape), case.role)
        outcome = trial(case.candidate.kernel)
        self._device.synchronize()  # or a fault would be laid to the next kernel
        return largest_error(outcome)

    def device_still_works(self) -> bool:
        """After some faults, a card fails every later call of that process."""
        try:
            ones = torch.ones(16).to(self._device.torch_device)
            self._device.synchronize()
            return bool((ones + ones).cpu().eq(2).all())
        except Exception:
            return False
