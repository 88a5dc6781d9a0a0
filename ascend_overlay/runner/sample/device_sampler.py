"""Samples on the card, once that has agreed with the host, and from graphs if the card has any."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import ModelConfig

from ascend_overlay.devices import sampling
from ascend_overlay.devices.interface import Graph
from ascend_overlay.devices.op import TOLERANCE, Resolver
from ascend_overlay.devices.ops.row_max_abs import ROW_MAX_ABS, native_row_max_abs
from ascend_overlay.devices.overflow import FLOAT16_MAX
from ascend_overlay.devices.sampling import SamplingMode
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.logger import logger
from ascend_overlay.runner.distributed.consensus import TrialError
from ascend_overlay.runner.graphs.capture import Graphs, padded_size

# Those that get graphs, in descending order of the memory that they take.
_RANDOM_MODES = (SamplingMode.RANK_ALL, SamplingMode.RANK_FEW, SamplingMode.DRAW)
_TRIAL_ROWS = 5  # one for each kind of setting, and one that overflowed
_TRIAL_LOGPROBS = 3


class DeviceSamplerInputs(NamedTuple):
    """Says how to sample one step."""

    mode: SamplingMode
    num_logprobs: int | None
    normalize: bool  # whether to give logprobs, and not logits
    graph: Graph | None = None  # whose input already holds the settings
    settings: Tensor | None = None  # on the card, for a step that is not greedy and has no graph


class DeviceSampler:
    """Applies temperature, top-k, top-p and min-p on the card."""

    def __init__(self, resolver: Resolver, config: ModelConfig) -> None:
        self._device = resolver.device
        self.vocab_size = config.get_vocab_size()
        shape = RowShape(config.dtype, config.get_hidden_size())
        self._row_max_abs = resolver.resolve(ROW_MAX_ABS, shape)
        self.graphs: Mapping[tuple[int, SamplingMode], Graph] = {}
        self._sizes: Sequence[int] = ()

    def prepare(
        self, settings: np.ndarray | None, num_logprobs: int | None, normalize: bool
    ) -> DeviceSamplerInputs:
        """Copy a step's settings to the card. They are None if every request is greedy."""
        mode = SamplingMode.GREEDY if settings is None else sampling.mode_for(settings)
        inputs = DeviceSamplerInputs(mode, num_logprobs, normalize)
        if settings is None or mode is SamplingMode.GREEDY:
            return inputs
        if size := padded_size(len(settings), self._sizes):
            self._device.upload_into(self._graph_settings[: len(settings)], settings)
            return inputs._replace(graph=self.graphs[size, mode])
        return inputs._replace(settings=self._device.upload(settings, torch.float32))

    def sample(
        self, logits: Tensor, hidden_states: Tensor, inputs: DeviceSamplerInputs, limit: float
    ) -> tuple[Tensor, Tensor]:
        """Return each row's token, and the report. `hidden_states` carry the overflow marks."""
        rows = len(logits)
        logits = self._graph_logits[:rows].copy_(logits) if inputs.graph else logits.float()
        max_abs = self._row_max_abs(logits).maximum(hidden_states[:, :1])
        sampling.mask_non_finite(logits, max_abs, limit)
        if inputs.graph:
            inputs.graph.replay()
            chosen = inputs.graph.result[:rows]
        else:
            chosen = sampling.choose(logits, inputs.settings, inputs.mode)
        report = sampling.report(logits, max_abs, chosen, inputs.num_logprobs, inputs.normalize)
        return chosen.flatten().int(), report

    @torch.inference_mode()
    def confirm(self) -> None:
        """Raise TrialError unless the card samples as the host does."""
        logits, settings = self._example(_TRIAL_ROWS)
        logits[-1, 0] = FLOAT16_MAX  # what an overflow leaves on a chip that has no inf
        card = self._device.torch_device

        def sample(logits: Tensor, settings: Tensor, mode: SamplingMode) -> Tensor:
            max_abs = native_row_max_abs(logits) if logits.is_cpu else self._row_max_abs(logits)
            sampling.mask_non_finite(logits, max_abs, FLOAT16_MAX)
            chosen = sampling.choose(logits, settings, mode)
            found = sampling.report(logits, max_abs, chosen, _TRIAL_LOGPROBS, True).cpu()
            return torch.cat((found[:-1].flatten(), found[-1, :1]))  # the rest of it is all ties

        allowed = TOLERANCE[torch.float16]  # less than one id differs from the next
        for mode in SamplingMode:
            found = sample(logits.to(card), settings.to(card), mode)
            expected = sample(logits.clone(), settings, mode)
            if not torch.allclose(found, expected, rtol=0, atol=allowed):
                raise TrialError("it differs from the host's")

    @torch.inference_mode()
    def capture(self, sizes: Sequence[int]) -> None:
        """Capture a graph for each size and random mode. If one fails, all steps run eagerly."""
        if not sizes:
            return
        example = self._example(sizes[-1])
        inputs = tuple(torch.zeros_like(x, device=self._device.torch_device) for x in example)

        def set_inputs() -> None:
            for target, values in zip(inputs, example, strict=True):
                target.copy_(values)

        try:
            graphs = Graphs[tuple[int, SamplingMode]](self._device, tolerance=0)
            for size in reversed(sizes):
                logits, settings = (tensor[:size] for tensor in inputs)
                for mode in _RANDOM_MODES:
                    settings.zero_()
                    choose = partial(sampling.choose, logits, settings, mode)
                    graphs.add((size, mode), choose, set_inputs)
        except TrialError as error:
            logger.warning("Sampling runs eagerly, and not from graphs: %s.", error)
            return
        self.graphs, self._sizes = graphs, sizes
        self._graph_logits, self._graph_settings = inputs

    def profile(self, logits: Tensor, max_logprobs: int) -> None:
        """Sample in the way that takes the most memory."""
        settings = self._example_settings(len(logits), np.random.default_rng(0))
        num_logprobs = self.vocab_size if max_logprobs < 0 else min(max_logprobs, self.vocab_size)
        inputs = self.prepare(settings, num_logprobs, normalize=True)
        self.sample(logits, logits, inputs._replace(mode=SamplingMode.RANK_ALL), FLOAT16_MAX)

    def _example(self, rows: int) -> tuple[Tensor, Tensor]:
        """Return logits and settings. A few tokens stand out, so rounding decides nothing."""
        generator = np.random.default_rng(0)
        logits = np.full((rows, self.vocab_size), -20, np.float32)
        count = min(self.vocab_size, 32)
        for row in logits:
            row[generator.choice(self.vocab_size, count, replace=False)] = np.arange(count) / 8
        return torch.from_numpy(logits), torch.from_numpy(self._example_settings(rows, generator))

    def _example_settings(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        temperature, top_k, top_p, min_p = (
            np.resize(values, rows)
            for values in ([0.7, 0, 1.5, 1], [5, 0, 0, 0], [0.8, 1, 0.5, 1], [0, 0, 0, 0.5])
        )
        exp_noise = 1 / generator.exponential(size=(rows, sampling.noise_size(self.vocab_size)))
        return sampling.pack_settings(temperature, top_k, top_p, min_p, exp_noise)
