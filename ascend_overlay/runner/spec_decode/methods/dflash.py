"""Drafts with DFlash, whose one forward pass turns a block of masks into all the drafts.

Its layers never run on the context. Each projects the target's states to its own keys and values,
which the masks then attend to, as they do to each other.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from ascend_overlay.devices.batch import Batch, ordinals
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import AttentionInputs
from ascend_overlay.devices.sampling.draw import bounded
from ascend_overlay.runner.graphs.runner import DecodeStep
from ascend_overlay.runner.spec_decode.autoregressive import AutoregressiveDrafter
from ascend_overlay.runner.spec_decode.draft_attention import Blocks, DraftAttention, build_metadata
from ascend_overlay.runner.spec_decode.passes import DraftModel, Pass, Plan

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from ascend_overlay.runner.model_runner import OverlayModelRunner


class DFlashModel(DraftModel):
    """Takes two passes: one stores the context's keys and values, and one runs the block."""

    def take_from(self, speculator: Any) -> None:
        self.block_len: int = speculator.num_query_per_req  # the newest token, and the masks
        self._num_drafts: int = speculator.num_speculative_steps
        self._mask_id: int = speculator.parallel_drafting_token_id
        self.model.model._fused_kv_weight = None  # a copy that only vLLM's own kernels read

    def run(
        self, passes: Sequence[Pass], states: Tensor | None, last_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        context, block = passes
        assert states is not None
        assert context.input_ids is not None
        with context.context, self.in_use():
            self._store_context(states, context.positions)
        newest = context.input_ids.index_select(0, last_tokens)
        masks = newest.new_full((len(newest), self.block_len - 1), self._mask_id)
        input_ids = torch.cat((newest[:, None], masks), 1).flatten()
        with block.context, self.in_use():
            output = self.model(input_ids=input_ids, positions=block.positions)
            # The newest token's own row gives a draft only in a block that has no row to spare.
            final = output.unflatten(0, (-1, self.block_len))[:, -self._num_drafts :]
            logits = self.model.logits_processor(self.model.lm_head, final.flatten(0, 1))
            return self.choose_all(logits.unflatten(0, (-1, self._num_drafts)), newest), final

    def choose_all(self, logits: Tensor, newest: Tensor) -> Tensor:
        """Return the drafts that follow `newest`, from logits [requests, drafts, vocabulary]."""
        return self.likeliest(logits.flatten(0, 1)).view(logits.shape[:2])

    def likeliest(self, logits: Tensor) -> Tensor:
        """Return the best token of each row over the draft's vocabulary, as the target's id."""
        best = bounded(logits.argmax(-1), logits.shape[-1])
        if (offsets := self.model.draft_id_to_target_id) is not None:
            best = best + offsets.index_select(0, best).int()
        return bounded(best, self.vocab_size)

    def _store_context(self, states: Tensor, positions: Tensor) -> None:
        """Write each layer's keys and values. vLLM's own method calls its CUDA kernels."""
        body, by_layer = self.model.model, get_forward_context().attn_metadata
        states = body.hidden_norm(self.model.combine_hidden_states(states))
        for layer in (each.self_attn for each in body.layers):
            sizes = layer.q_size, layer.kv_size, layer.kv_size
            query, key, value = layer.qkv_proj(states)[0].split(sizes, -1)
            key = layer.k_norm(key.unflatten(1, (-1, layer.head_dim))).flatten(1)
            _, key = layer.rotary_emb(positions, query, key)  # its kernels take both
            if layer.v_scale is not None:
                value = value * layer.v_scale
            if by_layer:  # there is no cache yet while memory is profiled
                key, value = (x.unflatten(1, (-1, layer.head_dim)) for x in (key, value))
                inputs = AttentionInputs(query, key, value, query, layer.attn.kv_cache, scale=1.0)
                slots = by_layer[layer.attn.layer_name].device_slots
                layer.attn.impl.kernels.write(inputs, slots)


class BlockAttention(DraftAttention):
    """Shows each row of a block to the decode kernel as a request of its own.

    All keys of the block are written first. So a row that is given the block's end as its context
    sees the later rows too, and no kernel needs another mask.
    """

    def __init__(self, runner: "OverlayModelRunner", is_causal: Mapping[str, bool]) -> None:
        super().__init__(runner, [name for name in is_causal if not is_causal[name]])
        causal = DraftAttention(runner, [name for name in is_causal if is_causal[name]])
        self._is_causal = [False] * len(self.groups) + [True] * len(causal.groups)
        self.groups += causal.groups
        self.layer_names += causal.layer_names

    def build_for_block(self, blocks: Blocks, positions: np.ndarray) -> list[object]:
        """Return each group's metadata for rows at `positions`, which is [requests, rows].

        A row beyond its request's capacity writes to block 0, and no row sees it.
        """
        capacity, requests = blocks.capacity[:, None], np.arange(len(positions))[:, None]
        fits, metadata = positions < capacity, []
        for group, table, is_causal in zip(
            self.groups, blocks.tables, self._is_causal, strict=True
        ):
            size = group.kv_cache_spec.block_size
            ends = 1 + (positions if is_causal else positions[:, -1:] + 0 * positions)
            seen = np.minimum(ends, capacity).clip(min=1).ravel()
            ids = table[requests, positions * fits // size].astype(np.int64) * fits
            rows = Batch(np.ones_like(seen), seen, table.repeat(positions.shape[1], 0), size)
            metadata.append(build_metadata(group, rows, (ids * size + positions % size).ravel()))
        return metadata


class DFlashDrafter(AutoregressiveDrafter):
    """Has the first pass of an EAGLE head, and then one pass over the block."""

    speculator = "DFlashSpeculator"
    architecture: ClassVar[str] = "DFlashDraftModel"
    model_kind: ClassVar[type[DraftModel]] = DFlashModel
    draft: DFlashModel
    attention: BlockAttention

    @classmethod
    def refusals(cls, config: "VllmConfig", device: Device) -> Iterator[str]:
        draft = config.speculative_config.draft_model_config
        if draft.architectures != [cls.architecture]:
            yield (
                f"The draft {draft.model} is a {', '.join(draft.architectures)}, which is not "
                f"supported yet. Use a {cls.architecture}, or another method."
            )
        else:
            yield from super().refusals(config, device)

    def initialize_kv_cache(self) -> None:
        model = self.draft.model
        pairs = model.get_draft_kv_cache_layer_names(), model.get_draft_attn_causal()
        self.attention = BlockAttention(self.runner, dict(zip(*pairs, strict=True)))

    def later_pass_lens(self) -> list[int]:
        return [self.draft.block_len]

    def plan(
        self,
        blocks: Blocks,
        input_ids: np.ndarray,
        query_lens: np.ndarray,
        context_lens: np.ndarray,
    ) -> Plan:
        last = self.runner.max_model_len - 1  # the rotary table's end
        positions = (context_lens - query_lens).repeat(query_lens) + ordinals(query_lens)
        metadata = self.attention.build(blocks, query_lens, context_lens, self.max_decode_len)
        context = DecodeStep(input_ids.clip(0, self.draft.vocab_size - 1), positions, metadata)
        positions = context_lens[:, None] + np.arange(self.draft.block_len)
        metadata = self.attention.build_for_block(blocks, positions)
        # The block's ids are put together on the device.
        block = DecodeStep(0 * positions.ravel(), positions.ravel().clip(max=last), metadata)
        return Plan([context, block], np.arange(len(input_ids)), query_lens.cumsum() - 1)


DRAFTER = DFlashDrafter
