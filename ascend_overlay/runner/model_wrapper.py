"""Presents a model on the device to vLLM's runner, whose tensors are all on the host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from vllm.config import ModelConfig

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.op import Resolver
from ascend_overlay.runner.layers.binding import bind_layers
from ascend_overlay.runner.layers.model_kernels import ModelKernels
from ascend_overlay.runner.layers.multimodal import CallsForCard
from ascend_overlay.runner.lora.adapters import Adapters
from ascend_overlay.runner.overflow import OverflowDetector, is_marked
from ascend_overlay.runner.token_feedback import resolve


class ModelWrapper(nn.Module):
    """Takes host inputs and gives host logits. Hidden states stay on the device."""

    inner: Any  # one of vLLM's models, which have no common class

    def __init__(self, model: nn.Module, device: Device, forward: Callable[..., Tensor]) -> None:
        """`forward` is the runner's, which chooses between a replay and `run`."""
        super().__init__()
        self.inner = model
        self.forward = forward
        self.overflow_detector: OverflowDetector | None = None
        self.adapters: Adapters | None = None
        self.newest_tokens: Tensor | None = None  # what placeholders among the ids stand for
        self._device = device
        self._encoder_calls = nullcontext if device.is_host else CallsForCard
        self._non_finite_rows: list[int] | None = None

    def bind_kernels(self, config: ModelConfig, resolver: Resolver) -> None:
        """Confirm the kernels that the model needs, and bind them to it and to its layers."""
        bind_layers(self.inner, resolver)
        self._kernels = ModelKernels(self.inner, config.dtype, resolver)
        if config.dtype == torch.float16 and not resolver.device.is_host:  # which keeps inf
            self.overflow_detector = OverflowDetector(self.inner, config, resolver)

    def run(self, **inputs: object) -> Tensor:
        """Run the model eagerly, on inputs that are on the device.

        If it gives auxiliary hidden states for a drafter, they follow the final ones in each row.
        `lora_slots` has each token's slot, if any token has an adapter.
        """
        if isinstance(input_ids := inputs.get("input_ids"), Tensor):
            inputs["input_ids"] = self._resolved(input_ids)
        slots = inputs.pop("lora_slots", None)
        adapters = (
            self.adapters.in_use(slots) if self.adapters and isinstance(slots, Tensor) else None
        )
        run = partial(self._as_one_tensor, inputs)
        with self._kernels.in_use(), adapters or nullcontext():
            return self.overflow_detector.forward(run) if self.overflow_detector else run()

    def embed_multimodal(self, inputs: dict[str, object], on_host: set[str]) -> Sequence[Tensor]:
        """Run the encoders. `on_host` names the inputs that the host reads, such as the grids."""
        for name in inputs.keys() - on_host:
            inputs[name] = tree_map_only(Tensor, self._device.to_device, inputs[name])
        run = partial(self.inner.embed_multimodal, **inputs)
        with self._kernels.in_use(), self._encoder_calls():
            return self.overflow_detector.encode(run) if self.overflow_detector else run()

    def embed_input_ids(self, input_ids: Tensor, **others: object) -> Tensor:
        input_ids = self._resolved(self._device.to_device(input_ids))
        with self._encoder_calls():
            return self.inner.embed_input_ids(input_ids, **others)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return float32 logits on the host. A row that overflowed is not finite."""
        logits = self.inner.compute_logits(hidden_states)
        if self.overflow_detector:
            largest = torch.finfo(logits.dtype).max
            logits = logits.masked_fill_(is_marked(hidden_states), largest).cpu().float()
            logits[logits.abs().amax(-1) >= largest] = torch.nan
        else:
            logits = logits.cpu().float()
        if self._non_finite_rows is not None:
            self._non_finite_rows += np.flatnonzero(~logits.sum(-1).isfinite().numpy()).tolist()
        return logits

    @contextmanager
    def noting_non_finite_rows(self) -> Iterator[list[int]]:
        """Yield a list that gets the rows of logits that are not finite, before vLLM masks any."""
        self._non_finite_rows = []
        try:
            yield self._non_finite_rows
        finally:
            self._non_finite_rows = None

    def _as_one_tensor(self, inputs: dict[str, object]) -> Tensor:
        output = self.inner(**inputs)
        return torch.cat((output[0], *output[1]), dim=-1) if isinstance(output, tuple) else output

    def _resolved(self, input_ids: Tensor) -> Tensor:
        return input_ids if self.newest_tokens is None else resolve(input_ids, self.newest_tokens)
