"""Runs every candidate of every operator, at the sizes of several models, on the chosen device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.op import Candidate, Op, Outcome, Shape
from ascend_overlay.devices.ops import all_ops
from ascend_overlay.devices.selection import current_selection
from ascend_overlay.devices.shapes import (
    AttentionShape,
    IndexerShape,
    MambaShape,
    MLAShape,
    MoEShape,
    SampleModel,
    Scheme,
)
from ascend_overlay.devices.verification.confirm import FirstCandidates, largest_error, run_trial
from ascend_overlay.devices.verification.timing import KernelCalls
from ascend_overlay.errors import OverlayError

# The fields by which the report describes each kind of layer, in its order.
_REPORTED = {
    "encoder": ("encoder", "num_heads head_size"),
    "experts": ("moe", "num_experts top_k intermediate_size use_ep"),
    "latent": ("mla", "rank rope_size"),
    "indexer": ("indexer", "num_heads head_size top_k"),
    "recurrent": (
        "mamba",
        "key_heads value_heads key_size value_size conv_width delta_rule state_dtype",
    ),
}


def _wanted_models(dtype: torch.dtype) -> list[SampleModel]:
    def attention(heads: int, kv_heads: int, size: int, block_size: int = 0) -> AttentionShape:
        return AttentionShape(dtype, heads, kv_heads, size, block_size)

    delta = MambaShape(
        dtype,
        key_heads=16,
        value_heads=32,
        key_size=128,
        value_size=128,
        conv_width=4,
        delta_rule=True,
        state_dtype=dtype,
    )
    mamba2 = delta._replace(
        key_heads=1, value_heads=48, value_size=64, delta_rule=False, state_dtype=torch.float32
    )
    mla = MLAShape(dtype, num_heads=16, rank=512, rope_size=64, nope_size=128, block_size=128)
    deepseek = SampleModel(7168, 2304, attention(16, 16, 192, block_size=128), mla=mla)
    return [
        SampleModel(
            576,
            1536,
            attention(9, 3, 64, block_size=128)._replace(window=512),
            encoder=attention(12, 12, 32),
        ),
        SampleModel(896, 4864, attention(14, 2, 64, block_size=16), mamba=mamba2, quantized=True),
        SampleModel(2560, 6912, attention(4, 4, 80, block_size=128), encoder=attention(16, 16, 80)),
        SampleModel(
            4096,
            12288,
            attention(32, 8, 128, block_size=128),
            moe=MoEShape(dtype, 4096, num_experts=128, top_k=8, intermediate_size=768),
        ),
        SampleModel(
            1024, 1000, attention(4, 1, 128, block_size=32)._replace(window=4096), int8_cache=True
        ),
        SampleModel(2304, 9216, attention(8, 4, 256, block_size=64), mamba=delta),
        deepseek._replace(
            moe=MoEShape(dtype, 7168, num_experts=16, top_k=8, intermediate_size=2048, use_ep=True)
        ),
        deepseek._replace(
            mla=mla._replace(top_k=2048),
            indexer=IndexerShape(dtype, num_heads=64, head_size=128, top_k=2048, block_size=128),
            int8_cache=True,
        ),
    ]


def _models_for(device: Device) -> Iterator[SampleModel]:
    """Yield the models that the device serves. It may take its default block size instead."""
    for dtype in device.dtypes:
        for model in _wanted_models(dtype):
            if model.mla and not device.has_latent_cache:
                continue
            wanted = model.attention
            usual = wanted._replace(block_size=device.default_block_size(wanted.head_size))
            if attention := next((x for x in (wanted, usual) if _accepts(device, x)), None):
                int8_cache = model.int8_cache and device.has_int8_cache
                yield model._replace(attention=attention, int8_cache=int8_cache)


def _accepts(device: Device, shape: AttentionShape) -> bool:
    try:
        device.check_attention(shape)
    except OverlayError:
        return False
    return True


class Case(NamedTuple):
    """Holds one candidate of one operator, at its shape in one model."""

    model: SampleModel
    op: Op
    shape: Shape
    candidate: Candidate

    def run(self, device: Device) -> Outcome:
        return run_trial(device, self.op, self.shape, self.candidate.kernel)

    def describe(self) -> dict[str, object]:
        """Return the case's fields in the report."""
        return {
            "name": self.candidate.name,
            "role": self.op.role,
            "shape": _describe_model(self.model),
            "documented": self.candidate.documented,
            "tolerance": self.op.tolerance(self.shape),
        }


def _describe_model(model: SampleModel) -> dict[str, object]:
    attention = model.attention
    described: dict[str, object] = {
        "dtype": _as_text(attention.dtype),
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "num_heads": attention.num_heads,
        "num_kv_heads": attention.num_kv_heads,
        "head_size": attention.head_size,
        "block_size": attention.block_size,
        "paged": model.mla is None,
    }
    if attention.window:
        described["window"] = attention.window
    for key, (kind, fields) in _REPORTED.items():
        if layer := getattr(model, kind):
            described[key] = " ".join(_as_text(getattr(layer, name)) for name in fields.split())
    schemes = " ".join(sorted(Scheme)) if model.quantized else ""
    return described | {"schemes": schemes, "int8_cache": model.int8_cache}


def _as_text(value: object) -> str:
    return str(value).removeprefix("torch.")


def cases_for(device: Device) -> list[Case]:
    """Return every case of an open device. Every process lists the same, in the same order."""
    resolver = FirstCandidates(device)
    return [
        Case(model, op, shape, candidate)
        for model in _models_for(device)
        for op in all_ops()
        if (shape := op.selftest_shape(model)) and device.uses(op, shape)
        for candidate in op.candidates(resolver, shape)
    ]


class Selftest:
    """Opens the first visible card, and measures cases on it."""

    def __init__(self) -> None:
        self._selection = current_selection()
        self._device = self._selection.device
        self._device.open(0)
        self.cases = cases_for(self._device)

    def describe_device(self) -> dict[str, str]:
        """Return the device's fields in the report."""
        name_of = getattr(torch.get_device_module(self._device.torch_type), "get_device_name", None)
        return {
            "device": self._selection.choice,
            "description": self._selection.label,
            "chip": name_of(0) if name_of else self._device.name,
        }

    def measure(self, case: Case) -> tuple[float, float | None]:
        """Return a case's largest relative error and, if it agrees, the seconds of its calls."""
        calls = KernelCalls()
        outcome = run_trial(self._device, case.op, case.shape, calls.watched(case.candidate.kernel))
        self._device.synchronize()  # or a fault would be laid to the next kernel
        error = largest_error(outcome)  # first, as a call may write to the outcome's tensors
        agrees = error <= case.op.tolerance(case.shape)
        return error, calls.seconds(self._device) if agrees else None

    def device_still_works(self) -> bool:
        """Report whether the device still adds. After some faults a card fails every later call."""
        try:
            ones = torch.ones(16).to(self._device.torch_device)
            self._device.synchronize()
            return bool((ones + ones).cpu().eq(2).all())
        except Exception:
            return False
