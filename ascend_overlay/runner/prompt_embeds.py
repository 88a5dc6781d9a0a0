"""Gives the model a request's own embeddings in place of its prompt's tokens.

Only a step that has such rows takes embeddings as its input. Decode steps are replayed as ever.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.cpu.input_batch import InputBatch

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.distributed.data_parallel import evenly
from ascend_overlay.runner.distributed.exchange_choice import gathering_only
from ascend_overlay.runner.graphs.capture import require_agreement
from ascend_overlay.runner.model_wrapper import ModelWrapper

Inputs = dict[str, Tensor | None]
_TRIAL_TOKENS = 4


class _Prompt(NamedTuple):
    embeds: Tensor  # on the host, with a row for each position
    positions: np.ndarray  # those that have no token, ascending


class PromptEmbeds:
    """Holds the embeddings of the running requests, on the first pipeline stage."""

    def __init__(self, model: ModelWrapper, device: Device) -> None:
        self._model, self._device = model, device
        self._prompts: dict[str, _Prompt] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._prompts)

    def update(self, gone: Iterable[str], new: Iterable[NewRequestData]) -> None:
        """Drop those of requests that have left, and take those of the new ones."""
        for req_id in gone:
            self._prompts.pop(req_id, None)
        for request in new:
            if (embeds := request.prompt_embeds) is not None:
                is_token = np.array(request.prompt_is_token_ids or [False] * len(embeds))
                self._prompts[request.req_id] = _Prompt(embeds, np.flatnonzero(~is_token))

    def put_into(self, inputs: Inputs, batch: InputBatch) -> Inputs:
        """Return a step's inputs, with embeddings if it has rows of any such prompt.

        A chunk from position 10 that begins at row 3 has position 12 in row 5.
        """
        rows, values = [], []
        for number in np.flatnonzero(batch.is_prefilling_np):
            if prompt := self._prompts.get(batch.req_ids[number]):
                start = batch.num_computed_tokens_np[number]
                chunk = start, start + batch.num_scheduled_tokens[number]
                positions = prompt.positions[slice(*prompt.positions.searchsorted(chunk))]
                rows.append(positions - start + batch.query_start_loc_np[number])
                values.append(prompt.embeds[positions])
        if not sum(map(len, rows)):
            return inputs
        if inputs["inputs_embeds"] is None:  # a multimodal model has them already
            inputs = self._embedded(inputs)
        embeds = inputs["inputs_embeds"]
        assert embeds is not None
        index = self._device.upload(np.concatenate(rows), torch.int64)
        embeds.index_copy_(0, index, self._device.to_device(torch.cat(values)))
        return inputs

    @torch.inference_mode()
    def confirm(self, config: VllmConfig) -> None:
        """Check that the model takes its tokens' embeddings as it takes the tokens.

        The other requests of a step would otherwise get wrong text.
        """
        model, count = config.model_config, min(_TRIAL_TOKENS, config.model_config.max_model_len)
        ids = self._device.upload(np.arange(count), torch.int64)
        positions = ids.repeat(3, 1) if model.uses_mrope else ids
        by_ids: Inputs = {"input_ids": ids, "positions": positions, "inputs_embeds": None}

        def run(inputs: Inputs) -> Tensor:
            with set_forward_context(None, config, count, evenly(count)), gathering_only():
                output = self._model.run(**inputs, intermediate_tensors=None)
            return tree_leaves(getattr(output, "tensors", output))[0].cpu()

        def compare() -> None:
            require_agreement(run(self._embedded(by_ids)), run(by_ids), TOLERANCE[model.dtype])

        try:
            run_on_all_ranks(compare)
        except TrialError as error:
            raise OverlayError(
                f"{model.model} does not give the same output for tokens and for their "
                "embeddings. Start without --enable-prompt-embeds."
            ) from error

    def _embedded(self, inputs: Inputs) -> Inputs:
        ids = inputs["input_ids"]
        assert ids is not None
        return inputs | {"input_ids": None, "inputs_embeds": self._model.embed_input_ids(ids)}
