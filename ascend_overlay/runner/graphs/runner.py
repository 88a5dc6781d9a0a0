"""Defines the runner of decode steps, on which as little Python runs as the device allows.

Nothing is replayed by default. A model is only if the backend of its layers offers a
`GraphSupport`, and a step only if the model gets nothing in it but tokens and positions.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import BatchDescriptor, get_forward_context, set_forward_context

from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.base import ExampleStep, GraphSupport, decode_query_len
from ascend_overlay.runner.distributed.consensus import TrialError

if TYPE_CHECKING:
    from ascend_overlay.runner.model_runner import OverlayModelRunner


def find_graph_support(runner: "OverlayModelRunner") -> GraphSupport | list[str]:
    """Return the means to replay a model's decode steps, or what it has that no graph takes."""
    groups = [group for groups in runner.attn_groups for group in groups]
    offers = [group.get_metadata_builder(0).graph_support() for group in groups]
    reasons = [offer for offer in offers if isinstance(offer, str)]
    if len(groups) != 1:
        reasons.append("several kinds of cache")
    if runner.uses_inputs_embeds or runner.model_config.uses_mrope:
        reasons.append("inputs other than tokens")
    if runner.use_pp:
        reasons.append("pipeline stages")
    return list(dict.fromkeys(reasons)) or offers[0]


class GraphRunner(ABC):
    """Runs the steps in which every request has a decode's number of tokens."""

    def __init__(self, runner: "OverlayModelRunner", support: GraphSupport) -> None:
        self._runner = runner
        self._support = support
        self._device = runner.compute_device
        self._config = runner.vllm_config
        self._tolerance = TOLERANCE[runner.dtype]
        self._query_len = decode_query_len(runner.vllm_config)
        (group,) = runner.kv_cache_config.kv_cache_groups
        self._layer_names = list(group.layer_names)

    @torch.inference_mode()
    def capture(self) -> None:
        """Capture what is to be replayed, while the cache is empty. A failure only warns."""
        try:
            self._capture()
        except TrialError as error:
            logger.warning("Decode steps run eagerly, and not from graphs: %s.", error)

    def run(self, inputs: Mapping[str, Tensor | None]) -> Tensor | None:
        """Return a step's hidden states, or None if it is no decode step that this serves."""
        context = get_forward_context()
        given = {name for name, value in inputs.items() if value is not None}
        if not context.attn_metadata or given != {"input_ids", "positions"}:
            return None
        metadata = context.attn_metadata[self._layer_names[0]]
        if (num_reqs := self._support.num_decodes(metadata)) is None:
            return None
        descriptor = self._descriptor(num_reqs, context.batch_descriptor.num_active_loras)
        input_ids, positions = inputs["input_ids"], inputs["positions"]
        assert input_ids is not None
        assert positions is not None
        return self._run(descriptor, input_ids.numpy(), positions.numpy(), metadata)

    @abstractmethod
    def _capture(self) -> None: ...

    @abstractmethod
    def _run(
        self,
        descriptor: BatchDescriptor,
        input_ids: np.ndarray,
        positions: np.ndarray,
        metadata: object,
    ) -> Tensor | None: ...

    def _descriptor(self, num_reqs: int, num_active_loras: int = 0) -> BatchDescriptor:
        return BatchDescriptor(
            num_tokens=num_reqs * self._query_len,
            num_reqs=num_reqs,
            uniform=True,
            num_active_loras=num_active_loras,
        )

    def _call_model(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self._runner.model.run(
            input_ids=input_ids, positions=positions, inputs_embeds=None, intermediate_tensors=None
        )

    def _call_outside_a_step(
        self, metadata: object, input_ids: Tensor, positions: Tensor
    ) -> Tensor:
        by_layer = dict.fromkeys(self._layer_names, metadata)
        with set_forward_context(
            by_layer, self._config, num_tokens=len(input_ids), slot_mapping={}
        ):
            return self._call_model(input_ids, positions)

    def _example(self, num_tokens: int) -> tuple[np.ndarray, ExampleStep]:
        """Return the token ids and the rest of a made-up step."""
        runner = self._runner
        num_blocks = runner.kv_cache_config.num_blocks
        example = self._support.build_example(num_tokens, num_blocks, runner.max_model_len)
        return (example.positions + 1) % runner.vocab_size, example

    def _zero_blocks(self, example: ExampleStep) -> None:
        self._runner.kv_block_zeroer.zero_block_ids(example.block_ids)
