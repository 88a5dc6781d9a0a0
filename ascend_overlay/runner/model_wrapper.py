"""The model, as vLLM's runner on the host sees it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ascend_overlay.runner.graphs.runner import GraphRunner
from ascend_overlay.runner.overflow import OverflowDetector, is_marked


class ModelWrapper(nn.Module):
    """Takes host inputs and gives host logits. Hidden states stay on the device, unless pooled."""

    def __init__(self, model: nn.Module, device: torch.device, pools: bool) -> None:
        super().__init__()
        self.inner = model
        self._device, self._pools = device, pools
        self.last_logits_finite = torch.ones(0, dtype=torch.bool)  # one entry a row
        self.decoder: GraphRunner | None = None
        self.overflow_detector: OverflowDetector | None = None

    def forward(self, **inputs: Any) -> Tensor:
        if self.decoder and (decoded := self.decoder.run(inputs)) is not None:
            return decoded
        on_device = {
            name: value.to(self._device) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }
        hidden_states = self.run_inner(**on_device)
        return (
            hidden_states.cpu()
            if self._pools and isinstance(hidden_states, Tensor)
            else hidden_states
        )

    def run_inner(self, **inputs: Any) -> Tensor:
        """Run the model on inputs that are on the device."""
        run = partial(self.inner, **inputs)
        return self.overflow_detector.forward(run) if self.overflow_detector else run()

    def embed_multimodal(self, **inputs: Any) -> Any:
        for name, value in inputs.items():  # the grids stay, as the host reads them
            if name.startswith("pixel_values") or name.endswith("_embeds"):
                inputs[name] = tree_map_only(Tensor, lambda x: x.to(self._device), value)
        run = partial(self.inner.embed_multimodal, **inputs)  # type: ignore[arg-type, misc]
        return self.overflow_detector.encode(run) if self.overflow_detector else run()

    def embed_input_ids(self, input_ids: Tensor, **others: Any) -> Tensor:
        return self.inner.embed_input_ids(input_ids.to(self._device), **others)  # type: ignore[operator]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return float32 logits on the host, with NaN in each row that overflowed."""
        logits = self.inner.compute_logits(hidden_states)  # type: ignore[operator]
        if not self.overflow_detector:
            logits = logits.cpu().float()
            self.last_logits_finite = logits.sum(-1).isfinite()
            return logits
        largest = torch.finfo(logits.dtype).max
        logits = logits.masked_fill_(is_marked(hidden_states), largest).cpu().float()
        self.last_logits_finite = logits.abs().amax(-1) < largest
        logits[~self.last_logits_finite] = torch.nan
        return logits
