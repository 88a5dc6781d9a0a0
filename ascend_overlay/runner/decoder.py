"""Runs a card's decode steps: from a graph where there is one, and else eagerly from one copy."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context, set_forward_context

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.confirmation import TOLERANCE
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import MAX_REQUESTS
from ascend_overlay.devices.plain_candidates import NAME as PLAIN_TORCH
from ascend_overlay.devices.shapes import ModelShape, Scheme
from ascend_overlay.runner.attention_step import AttentionStep
from ascend_overlay.runner.decode_step import BLOCKS, DecodeStep, as_columns
from ascend_overlay.runner.layer_hooks import using_caches
from ascend_overlay.runner.log import logger
from ascend_overlay.runner.replay import Graphs, TrialError, replay_sizes, size_for, together

# In plain torch these go by numbers on the host, which a graph would freeze.
_NEEDED_ON_THE_CARD = ("write_cache", "decode", "experts", Scheme.DYNAMIC_EXPERTS)


def obstacles(runner: Any, shape: ModelShape) -> Iterator[str]:
    """What keeps a model from `Decoder`. Its decode steps then go the way of any other step."""
    kinds = {
        "recurrent layers": shape.recurrent,
        "a compressed or int8 cache": shape.latent or shape.int8_cache,
        "several kinds of cache": sum(map(len, runner.attn_groups)) != 1,
        "inputs other than tokens": runner.uses_inputs_embeds or runner.model_config.uses_mrope,
        "pipeline stages": runner.use_pp,
    }
    return (kind for kind, present in kinds.items() if present)


class Decoder:
    def __init__(self, model: nn.Module, config: Any, device: Device, shape: ModelShape) -> None:
        self._model, self._config, self._device, self._shape = model, config, device, shape
        self._graphs: Mapping[Any, Any] = {}
        self._sizes: list[int] = []
        self._columns: dict[int, Tensor] = {}  # each graph's inputs

    def run(self, inputs: dict[str, Any]) -> Tensor | None:
        """The hidden states, if the present step is one of decodes."""
        steps = get_forward_context().attn_metadata
        step = next(iter(steps.values())) if steps else None
        if not isinstance(step, AttentionStep) or not self._takes(step.batch):
            return None
        batch, size = step.batch, size_for(len(step.batch), self._sizes)
        columns = as_columns(inputs["input_ids"].numpy(), step.slots, batch, size or len(batch))
        if size is None:
            lean = DecodeStep(self._device, batch, self._device.upload(columns, torch.int32))
            steps.update(dict.fromkeys(steps, lean))
            return self._model(**inputs | lean.model_inputs)
        self._feed(columns)
        with using_caches(self._layers):
            self._graphs[size].replay()
        return self._graphs[size].result[: len(batch)]

    @torch.inference_mode()
    def capture(self, runner: Any, kernels: Mapping[str, str]) -> None:
        """While the cache is empty. `kernels` names the confirmed one of each role."""
        device, alone = self._device, self._config.parallel_config.tensor_parallel_size == 1
        sizes = replay_sizes(self._config, device, None if alone else device.max_collective_graphs)
        if not sizes:
            return
        (group,) = runner.kv_cache_config.kv_cache_groups
        self._layers = list(group.layer_names)
        try:
            together(partial(_require_card_kernels, kernels))
            graphs = Graphs(device, TOLERANCE[self._shape.dtype])
            for size in reversed(sizes):  # so that the smaller fit in the memory of the first
                self._capture(graphs, size, runner)
        except TrialError as error:
            self._columns.clear()
            logger.warning("Decode steps run eagerly, and not from graphs: %s.", error)
            return
        self._graphs, self._sizes = graphs, sizes
        logger.info("Decode steps are replayed from graphs, at batch sizes %s.", sizes)

    def _takes(self, batch: Batch) -> bool:
        within_window = not self._shape.window or batch.context_lens.max() <= self._shape.window
        return batch.num_tokens == len(batch) <= MAX_REQUESTS and bool(within_window)

    def _feed(self, columns: np.ndarray) -> None:
        self._columns[columns.shape[1]][: len(columns)].copy_(torch.from_numpy(columns))

    def _capture(self, graphs: Graphs, size: int, runner: Any) -> None:
        block_size, longest = self._shape.block_size, runner.max_model_len
        self._columns[size] = self._device.upload(
            np.zeros((BLOCKS + -(-longest // block_size), size)), torch.int32
        )
        # Captured on the shortest contexts there are, and compared on others.
        ones = np.ones(size, np.int32)
        idle = Batch(ones, ones, np.zeros((size, 1), np.int32), block_size)
        self._feed(as_columns(ones, -ones, idle, size))

        room = min((runner.kv_cache_config.num_blocks - 1) * block_size, longest)
        trial = _trial(max(size - 1, 1), min(room, self._shape.window or room), block_size)
        slots = trial.slots(trial.context_lens[:, None] - 1).ravel()
        columns = as_columns(slots % runner.vocab_size, slots, trial, size)
        erase = partial(runner.kv_block_zeroer.zero_block_ids, trial.block_table[0].tolist())

        def vary() -> None:
            erase()
            self._feed(columns)

        try:
            graphs.add(size, partial(self._forward, idle, self._columns[size]), vary)
        finally:
            erase()

    def _forward(self, batch: Batch, columns: Tensor) -> Tensor:
        step = DecodeStep(self._device, batch, columns)
        steps = dict.fromkeys(self._layers, step)
        with set_forward_context(steps, self._config, num_tokens=len(batch), slot_mapping={}):
            return self._model(**step.model_inputs, inputs_embeds=None, intermediate_tensors=None)


def _require_card_kernels(kernels: Mapping[str, str]) -> None:
    if plain := [role for role in _NEEDED_ON_THE_CARD if kernels.get(role) == PLAIN_TORCH]:
        raise TrialError(f"plain torch serves {' and '.join(plain)}")


def _trial(rows: int, room: int, block_size: int) -> Batch:
    """Successive tokens of one text, so that each reads what others wrote, across two blocks."""
    end = min(block_size + rows // 2 + 1, room)
    lengths = np.arange(max(end - rows, 0), end, dtype=np.int32) + 1
    blocks = np.arange(-(-end // block_size), 0, -1, dtype=np.int32)
    return Batch(np.ones_like(lengths), lengths, np.tile(blocks, (len(lengths), 1)), block_size)
