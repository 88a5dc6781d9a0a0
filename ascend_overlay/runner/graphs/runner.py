"""Decode steps have a way of their own, on which as little Python runs as the device allows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, set_forward_context

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import MAX_REQUESTS
from ascend_overlay.devices.shapes import ModelShape
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.paged_metadata import AttentionMetadata
from ascend_overlay.runner.graphs.capture import TrialError


def unsupported_reasons(runner: Any, shape: ModelShape) -> Iterator[str]:
    """What keeps a model from a Decoder. Its decode steps then go the way of any other step."""
    kinds = {
        "recurrent layers": shape.recurrent,
        "a compressed or int8 cache": shape.latent or shape.int8_cache,
        "several kinds of cache": sum(map(len, runner.attn_groups)) != 1,
        "inputs other than tokens": runner.uses_inputs_embeds or runner.model_config.uses_mrope,
        "pipeline stages": runner.use_pp,
    }
    return (kind for kind, present in kinds.items() if present)


class GraphRunner(ABC):
    def __init__(self, runner: Any, device: Device, shape: ModelShape) -> None:
        self._runner, self._device, self._shape = runner, device, shape
        self._model, self._config = runner.get_model(), runner.vllm_config
        (group,) = runner.kv_cache_config.kv_cache_groups
        self._layers = list(group.layer_names)

    def run(self, inputs: dict[str, Any]) -> Tensor | None:
        """The hidden states, unless the present step is to go the usual way."""
        steps = get_forward_context().attn_metadata
        step = steps[self._layers[0]] if steps else None
        if not isinstance(step, AttentionMetadata):
            return None
        batch, window = step.batch, self._shape.window
        if not batch.num_tokens == len(batch) <= MAX_REQUESTS:
            return None
        if window and batch.context_lens.max() > window:
            return None
        return self._decode(inputs["input_ids"].numpy(), step.slots, batch)

    @torch.inference_mode()
    def record(self, kernels: Mapping[str, str]) -> None:
        """While the cache is empty. `kernels` names the confirmed one of each role."""
        try:
            self._record(kernels)
        except TrialError as error:
            logger.warning("Decode steps run eagerly, and not from graphs: %s.", error)

    @abstractmethod
    def _decode(self, tokens: np.ndarray, slots: np.ndarray, batch: Batch) -> Tensor | None: ...

    @abstractmethod
    def _record(self, kernels: Mapping[str, str]) -> None: ...

    def _forward(self, step: Any, tokens: Tensor, positions: Tensor) -> Tensor:
        """For a recording, outside any of vLLM's steps."""
        steps = dict.fromkeys(self._layers, step)
        with set_forward_context(steps, self._config, num_tokens=len(tokens), slot_mapping={}):
            return self._call_model(tokens, positions)

    def _call_model(self, tokens: Tensor, positions: Tensor) -> Tensor:
        unused = {"inputs_embeds": None, "intermediate_tensors": None}
        return self._runner.model.run_inner(input_ids=tokens, positions=positions, **unused)

    def _trial(self, rows: int) -> tuple[np.ndarray, np.ndarray, Batch]:
        """Successive tokens of one text, so that each reads what others wrote, across blocks."""
        runner, size = self._runner, self._shape.block_size
        room = (runner.kv_cache_config.num_blocks - 1) * size, runner.max_model_len
        end = min(max(size + rows // 2 + 1, rows), *room, self._shape.window or room[0])
        lengths = np.arange(max(end - rows, 0), end, dtype=np.int32) + 1
        blocks = np.arange(-(-end // size), 0, -1, dtype=np.int32)
        batch = Batch(np.ones_like(lengths), lengths, np.tile(blocks, (len(lengths), 1)), size)
        slots = batch.slots(lengths[:, None] - 1).ravel()
        return slots % runner.vocab_size, slots, batch

    def _erase(self, trial: Batch) -> None:
        self._runner.kv_block_zeroer.zero_block_ids(trial.block_table[0].tolist())
