"""Makes up decode steps, on which a replay is compared with the eager model.

Layers of different KV cache groups may share tensors, so each group gets block ids of its own.
"""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.utils import AttentionGroup

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.overflow import FLOAT16_MAX
from ascend_overlay.kv_cache.allocation import LayerCache, zero_blocks
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.base import decode_query_len
from ascend_overlay.runner.graphs.runner import DecodeStep, attention_groups
from ascend_overlay.runner.lora.punica import NO_SLOT

if TYPE_CHECKING:
    from ascend_overlay.runner.model_runner import OverlayModelRunner

_MAX_STATES = 7  # each takes a block, which must be filled twice
_INT8_DEVIATION = 30


class Example:
    """Holds a step of at most `num_reqs` requests, for a cache that no request has used yet.

    Its tokens are successive ones of one text, so each reads what others wrote, across a block's
    boundary. In a recurrent layer, each request has a state of its own. The text has `min_context`
    tokens or more, if the cache and --max-model-len allow.
    """

    def __init__(self, runner: "OverlayModelRunner", num_reqs: int, min_context: int = 0) -> None:
        self._runner = runner
        self._random = cache(self._draw)
        groups, plan = attention_groups(runner), runner.kv_cache_config
        query_len = decode_query_len(runner.vllm_config)
        share = (plan.num_blocks - 1) // len(plan.kv_cache_groups)  # block 0 is for padding
        sizes = [x.kv_cache_spec.block_size for x in groups if not x.backend.is_ssm()]
        longest = min([runner.max_model_len, *(share * size for size in sizes)])
        if len(sizes) < len(groups):
            num_reqs = max(min(num_reqs, share // query_len, _MAX_STATES), 1)
        num_tokens = min(num_reqs, longest // query_len) * query_len
        across_blocks = max(sizes, default=0) + num_tokens // 2 + 1
        end = self.context_len = min(max(across_blocks, num_tokens, min_context), longest)
        positions = np.arange(end - num_tokens, end, dtype=np.int32)
        context_lens = positions[query_len - 1 :: query_len] + 1
        tables = [
            1 + x.kv_cache_group_id * share + _table(x, context_lens, query_len) % share
            for x in groups
        ]
        self.step = _step(runner, positions, context_lens, tables)
        if runner.adapters:  # every other token has the adapter in slot 0
            self.step = self.step._replace(lora_slots=NO_SLOT * (np.arange(num_tokens) % 2))
        layers = runner.compilation_config.static_forward_context
        self._blocks: list[tuple[list[LayerCache], list[int]]] = [
            ([layers[name].kv_cache for name in group.layer_names], np.unique(table).tolist())
            for group, table in zip(groups, tables, strict=True)
        ]

    def fill_blocks(self, huge: bool = False) -> None:
        """Put the same random values in its blocks each time. Zeros would hide a wrong length.

        With `huge`, each float16 value is the largest, so that the model overflows.
        """
        for caches, ids in self._blocks:
            for each in caches:
                for blocks in each:
                    data = self._random((len(ids), *blocks.shape[1:]), blocks.dtype)
                    if huge and data.dtype is torch.float16:
                        data = data.sign() * FLOAT16_MAX
                    each.block_kernel.write(blocks, ids, data)

    def fill(self, tensor: Tensor) -> None:
        """Put the same random values in a tensor at each call."""
        tensor.copy_(self._random(tuple(tensor.shape), tensor.dtype))

    def close(self) -> None:
        """Zero its blocks again, and the block of padding."""
        for caches, ids in self._blocks:
            zero_blocks(caches, [0, *ids])
        self._random.cache_clear()

    def _draw(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        if not dtype.is_floating_point:
            values = (values * _INT8_DEVIATION).clamp(-127, 127)
        return values.to(dtype).to(self._runner.compute_device.torch_device)


def padding_step(runner: "OverlayModelRunner") -> DecodeStep:
    """Return a step whose one request is as good as padding: it starts a text in block 0."""
    query_len = decode_query_len(runner.vllm_config)
    positions = np.arange(query_len, dtype=np.int32)
    context_lens = positions[-1:] + 1
    tables = [0 * _table(group, context_lens, query_len) for group in attention_groups(runner)]
    return _step(runner, positions, context_lens, tables)


def _table(group: AttentionGroup, context_lens: np.ndarray, query_len: int) -> np.ndarray:
    """Number a group's blocks from 0. A recurrent layer has one for each token of a request."""
    count, width = len(context_lens), cdiv(int(context_lens[-1]), group.kv_cache_spec.block_size)
    if group.backend.is_ssm():
        ids = np.arange(count)[:, None] * query_len + np.arange(width + query_len - 1) % query_len
    else:
        ids = np.tile(np.arange(width)[::-1], (count, 1))
    return ids.astype(np.int32)


def _step(
    runner: "OverlayModelRunner",
    positions: np.ndarray,
    context_lens: np.ndarray,
    tables: list[np.ndarray],
) -> DecodeStep:
    """Let each group's builder describe the step, as it does one of vLLM's."""
    query_lens = np.full_like(context_lens, len(positions) // len(context_lens))
    starts = torch.from_numpy(np.append(0, query_lens.cumsum()).astype(np.int32))
    metadata = []
    for group, table in zip(attention_groups(runner), tables, strict=True):
        batch = Batch(query_lens, context_lens, table, group.kv_cache_spec.block_size)
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=torch.from_numpy(context_lens),
            num_reqs=len(batch),
            num_actual_tokens=batch.num_tokens,
            max_query_len=int(query_lens[0]),
            max_seq_len=int(context_lens[-1]),
            block_table_tensor=torch.from_numpy(table),
            slot_mapping=torch.from_numpy(batch.slots(positions.reshape(len(batch), -1)).ravel()),
        )
        metadata.append(group.get_metadata_builder(0).build(0, common))
    input_ids = (positions + 1) % runner.vocab_size
    if runner.model_config.uses_mrope:  # an image's tokens differ in each dimension
        positions = positions // np.arange(1, runner.model_config.mrope_num_dims + 1)[:, None]
    return DecodeStep(input_ids, positions, metadata)
