"""Defines the runner of decode steps, on which as little Python runs as the device allows.

Nothing is replayed by default. A model is only if the backends of all its layers offer a
`GraphSupport`, and a step only if the model gets no input in it that this module does not know.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import BatchDescriptor, get_forward_context, set_forward_context
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.utils import AttentionGroup

from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.base import GraphSupport, decode_query_len
from ascend_overlay.runner.distributed.consensus import TrialError
from ascend_overlay.runner.distributed.data_parallel import agree_on_step, evenly

if TYPE_CHECKING:
    from ascend_overlay.runner.model_runner import OverlayModelRunner

ModelOutput: TypeAlias = Tensor | IntermediateTensors


class DecodeStep(NamedTuple):
    """Holds the numbers of one decode step, on the host."""

    input_ids: np.ndarray
    positions: np.ndarray  # with M-RoPE, a row for each dimension
    metadata: Sequence[object]  # for each of `attention_groups`
    lora_slots: np.ndarray | None = None  # of each token, if any has an adapter


def attention_groups(runner: "OverlayModelRunner") -> list[AttentionGroup]:
    """Return each set of layers that share a KV cache group and a metadata builder."""
    return [group for groups in runner.attn_groups for group in groups]


class GraphRunner(ABC):
    """Runs the steps in which no request has more than a decode's number of tokens."""

    replayed_tokens = 0  # of the last step, with padding. It is 0 if that ran eagerly.

    def __init__(self, runner: "OverlayModelRunner") -> None:
        self._runner = runner
        self._device = runner.compute_device
        self._config = runner.vllm_config
        self._tolerance = TOLERANCE[runner.dtype]
        self._query_len = decode_query_len(runner.vllm_config)
        self._groups = attention_groups(runner)
        self._layer_names = [name for group in self._groups for name in group.layer_names]
        offers = [group.get_metadata_builder(0).graph_support() for group in self._groups]
        self._unsupported = list(dict.fromkeys(x for x in offers if isinstance(x, str)))
        self._supports: list[GraphSupport] = [] if self._unsupported else offers
        # What the model gets beside its positions.
        self._source = "inputs_embeds" if runner.uses_inputs_embeds else "input_ids"
        if not runner.is_first_pp_rank:
            self._source = "intermediate_tensors"

    @torch.inference_mode()
    def capture(self) -> None:
        """Capture what is to be replayed, while the cache is empty. A failure only warns."""
        try:
            self._capture()
        except TrialError as error:
            logger.warning("Decode steps run eagerly, and not from graphs: %s.", error)

    def run(
        self, inputs: Mapping[str, Tensor | None], batch: InputBatch | None
    ) -> ModelOutput | None:
        """Return a step's hidden states, or None if it is no decode step that this serves.

        An idle engine has no `batch`. Either way, this agrees on the step with the other engines.
        """
        self.replayed_tokens = 0
        if batch is None:
            most_reqs = agree_on_step(1 if self._supports else None)
            return None if most_reqs is None else self._run_idle(most_reqs)
        if (found := self._decode_step(inputs, batch)) is None:
            agree_on_step(None)
            return None
        descriptor, step = found
        return self._run(descriptor, step, agree_on_step(descriptor.num_reqs))

    def _decode_step(
        self, inputs: Mapping[str, Tensor | None], batch: InputBatch
    ) -> tuple[BatchDescriptor, DecodeStep] | None:
        context = get_forward_context()
        given = {name for name, value in inputs.items() if value is not None} - {"lora_slots"}
        if not (self._supports and context.attn_metadata) or given != {self._source, "positions"}:
            return None
        # Around an image's tokens, a model may run other code.
        if self._runner.uses_inputs_embeds and batch.is_prefilling_np.any():
            return None
        metadata = [context.attn_metadata[group.layer_names[0]] for group in self._groups]
        counts = [x.num_decodes(y) for x, y in zip(self._supports, metadata, strict=True)]
        if None in counts:
            return None
        positions, slots = inputs["positions"], inputs.get("lora_slots")
        assert positions is not None
        step = DecodeStep(batch.input_ids.numpy(), positions.numpy(), metadata)
        if slots is not None:
            step = step._replace(lora_slots=slots.numpy())
        return self._descriptor(max(filter(None, counts)), has_lora=slots is not None), step

    @abstractmethod
    def max_requests(self) -> int:
        """Return the most requests in a step that can be replayed, or 0 if none can."""

    @abstractmethod
    def _capture(self) -> None: ...

    @abstractmethod
    def _run(
        self, descriptor: BatchDescriptor, step: DecodeStep, most_reqs: int | None
    ) -> ModelOutput | None:
        """Run a decode step. `most_reqs` is of any engine, or None if one of them cannot replay."""

    def _run_idle(self, most_reqs: int) -> ModelOutput | None:
        """Replay padding alone, if the engines that have requests replay too."""
        return None

    def _descriptor(self, num_reqs: int, has_lora: bool = False) -> BatchDescriptor:
        return BatchDescriptor(
            num_tokens=num_reqs * self._query_len,
            num_reqs=num_reqs,
            uniform=True,
            num_active_loras=int(has_lora),  # one graph serves any number
        )

    def _by_layer(self, metadata: Sequence[object]) -> dict[str, object]:
        pairs = zip(self._groups, metadata, strict=True)
        return {name: each for group, each in pairs for name in group.layer_names}

    def _outside_a_step(
        self, metadata: Sequence[object], num_tokens: int, is_padding: Tensor | None = None
    ) -> AbstractContextManager[None]:
        return set_forward_context(
            self._by_layer(metadata),
            self._config,
            num_tokens=num_tokens,
            num_tokens_across_dp=evenly(num_tokens),
            slot_mapping={},
            is_padding=is_padding,
        )
