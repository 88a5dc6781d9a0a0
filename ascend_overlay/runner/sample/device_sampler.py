"""Sampling on the card: confirmed against the host, and replayed from graphs if it has any."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices import sampling
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.native import layers as plain
from ascend_overlay.devices.overflow import FLOAT16_MAX
from ascend_overlay.devices.sampling import SamplingMode
from ascend_overlay.devices.verification.confirm import TOLERANCE
from ascend_overlay.logger import logger
from ascend_overlay.runner.graphs.capture import Graphs, TrialError, size_for

_DRAWING = (
    SamplingMode.RANK_ALL,
    SamplingMode.RANK_FEW,
    SamplingMode.DRAW,
)  # by the memory that they take
_TRIAL_ROWS = 5  # one for each kind of setting, and one that overflowed
_TRIAL_LOGPROBS = 3


class DeviceSamplerOutput(NamedTuple):
    """On the host."""

    tokens: Tensor  # [rows, 1]
    finite: Tensor
    logprobs: tuple[Tensor, Tensor, Tensor] | None  # ids, their scores, and the chosen one's rank


class DeviceSampler:
    def __init__(self, device: Device, vocabulary: int) -> None:
        self._device, self.vocabulary = device, vocabulary
        self._graphs: Mapping[Any, Any] = {}
        self._sizes: Sequence[int] = ()
        self._inputs: tuple[Tensor, ...] = ()  # of every graph: the logits, and the settings
        self.prepare(None)

    def prepare(self, settings: np.ndarray | None) -> None:
        """For the next `draw`. None if every request is greedy."""
        self._mode = SamplingMode.GREEDY if settings is None else sampling.mode_for(settings)
        self._settings, self._size = None, None
        if settings is None or self._mode is SamplingMode.GREEDY:
            return
        self._size = size_for(len(settings), self._sizes)
        if self._size:
            self._inputs[1][: len(settings)].copy_(torch.from_numpy(settings))
        else:
            self._settings = self._device.upload(settings, torch.float32)

    def draw(
        self, logits: Tensor, hidden_states: Tensor, top: int | None, normalize: bool
    ) -> DeviceSamplerOutput:
        """Sample a token from each row. `hidden_states` say which are marked as overflowed."""
        rows = len(logits)
        limit = min(torch.finfo(x.dtype).max for x in (logits, hidden_states))
        logits = self._inputs[0][:rows].copy_(logits) if self._size else logits.float()
        max_abs = self._device.kernels.row_max_abs(logits).maximum(hidden_states[:, :1])
        sampling.mask_non_finite(logits, max_abs, limit)
        if self._size:
            graph = self._graphs[self._size, self._mode]
            graph.replay()
            chosen = graph.result[:rows]
        else:
            chosen = sampling.choose(logits, self._settings, self._mode)
        return _read(sampling.report(logits, max_abs, chosen, top, normalize).cpu(), top, limit)

    @torch.inference_mode()
    def confirm(self) -> None:
        """Raises unless the card samples as the host does."""
        (logits, settings), card = self._example(_TRIAL_ROWS), self._device.torch_device
        logits[-1, 0] = FLOAT16_MAX  # what an overflow leaves on a chip that has no inf

        def sample(logits: Tensor, settings: Tensor, work: SamplingMode) -> Tensor:
            kernel = plain.row_max_abs if logits.is_cpu else self._device.kernels.row_max_abs
            max_abs = kernel(logits)
            sampling.mask_non_finite(logits, max_abs, FLOAT16_MAX)
            chosen = sampling.choose(logits, settings, work)
            found = sampling.report(logits, max_abs, chosen, _TRIAL_LOGPROBS, True).cpu()
            return torch.cat((found[:-1].flatten(), found[-1, :1]))  # the rest of it is all ties

        for work in SamplingMode:
            found = sample(logits.to(card), settings.to(card), work)
            allowed = TOLERANCE[torch.float16]  # less than one id differs from the next
            if not torch.allclose(
                found, sample(logits.clone(), settings, work), rtol=0, atol=allowed
            ):
                raise TrialError("it differs from the host's")

    @torch.inference_mode()
    def capture(self, sizes: Sequence[int]) -> None:
        if not sizes:
            return
        example = self._example(sizes[-1])
        inputs = tuple(torch.zeros_like(x, device=self._device.torch_device) for x in example)

        def vary() -> None:
            for target, values in zip(inputs, example, strict=True):
                target.copy_(values)

        try:
            graphs = Graphs(self._device, tolerance=0)
            for size in reversed(sizes):
                logits, settings = (tensor[:size] for tensor in inputs)
                for work in _DRAWING:
                    settings.zero_()
                    graphs.add((size, work), partial(sampling.choose, logits, settings, work), vary)
        except TrialError as error:
            logger.warning("Sampling runs eagerly, and not from graphs: %s.", error)
            return
        self._graphs, self._sizes, self._inputs = graphs, sizes, inputs

    def run_largest(self, logits: Tensor, top: int) -> None:
        """For measuring memory."""
        self.prepare(self._example_settings(len(logits), np.random.default_rng(0)))
        self._mode = SamplingMode.RANK_ALL
        top = self.vocabulary if top < 0 else min(top, self.vocabulary)
        self.draw(logits, logits, top, normalize=True)

    def _example(self, rows: int) -> tuple[Tensor, Tensor]:
        """A few tokens stand out, and differ enough that rounding decides nothing."""
        generator = np.random.default_rng(0)
        logits = np.full((rows, self.vocabulary), -20, np.float32)
        count = min(self.vocabulary, 32)
        for row in logits:
            row[generator.choice(self.vocabulary, count, replace=False)] = np.arange(count) / 8
        return torch.from_numpy(logits), torch.from_numpy(self._example_settings(rows, generator))

    def _example_settings(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        temperature, top_k, top_p, min_p = (
            np.resize(values, rows)
            for values in ([0.7, 0, 1.5, 1], [5, 0, 0, 0], [0.8, 1, 0.5, 1], [0, 0, 0, 0.5])
        )
        exp_noise = 1 / generator.exponential(size=(rows, sampling.noise_size(self.vocabulary)))
        return sampling.pack_settings(temperature, top_k, top_p, min_p, exp_noise)


def _read(report: Tensor, top: int | None, limit: float) -> DeviceSamplerOutput:
    width = 1 + (top or 0)
    ids = report[:, 1 : 1 + width].long()
    logprobs = None if top is None else (ids, report[:, 1 + width : -1], report[:, -1].long())
    return DeviceSamplerOutput(ids[:, :1].contiguous(), report[:, 0] < limit, logprobs)
