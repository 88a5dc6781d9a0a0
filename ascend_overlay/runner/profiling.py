"""Measures the memory that the largest step needs. vLLM's own profile run skips attention."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.cpu.logprob import CHUNK_SIZE

from ascend_overlay.devices.batch import Batch, StateBatch
from ascend_overlay.devices.interface import Device, Memory
from ascend_overlay.devices.kernels import MAX_PREFILL_LEN, AttentionInputs, QuantParams, ScanInputs
from ascend_overlay.devices.shapes import ModelShape
from ascend_overlay.kv_cache.allocation import allocate_layer
from ascend_overlay.runner.attention.mamba import MambaMetadata
from ascend_overlay.runner.attention.mla import MLAMetadata, MLATokens, MLAWeights
from ascend_overlay.runner.attention.paged_metadata import AttentionMetadata
from ascend_overlay.runner.sample.sampler import SplitSampler


@torch.inference_mode()
def profile_memory(runner: Any, device: Device, shape: ModelShape) -> Memory:
    layers = _EmptyLayers(device, shape)
    device.reset_peak_memory()
    runner.profile_run()
    if runner.is_last_pp_rank and not runner.is_pooling_model:
        # Prompt logprobs ask for more rows of logits at once than any batch does.
        rows = min(CHUNK_SIZE, runner.max_num_tokens)
        runner.model.compute_logits(layers.zeros(rows, shape.hidden_size))
    if isinstance(runner.sampler, SplitSampler):
        states = layers.zeros(min(runner.max_num_reqs, runner.max_num_tokens), shape.hidden_size)
        top = runner.model_config.max_logprobs
        runner.sampler.card.run_largest(runner.get_model().compute_logits(states), top)
        del states
    model = device.memory()

    device.reset_peak_memory()
    limits = runner.max_num_reqs, runner.max_num_tokens, runner.max_model_len
    for query_lens, context_lens in _largest_batches(*limits, bool(device.kernels.long_prefill)):
        # Every entry names block 0, so a cache of one block stands for any context.
        table = np.zeros((len(query_lens), max(context_lens) // shape.block_size + 1), np.int32)
        for run in layers.kinds():
            run(Batch(np.array(query_lens), np.array(context_lens), table, shape.block_size))
    attention = device.memory()
    # Added, as the model's activations are alive while attention runs.
    return attention._replace(transient=model.transient + attention.transient)


def _largest_batches(
    requests: int, tokens: int, context: int, long_prefill: bool
) -> list[tuple[list[int], list[int]]]:
    """For each kernel, the most requests and tokens that a step allows, and the longest context."""
    decodes = [1] * min(requests, tokens)
    prompts = _fill(tokens, min(context, MAX_PREFILL_LEN), requests)
    chunks = _fill(tokens, max(context - 1, 1), requests)
    batches = [
        (decodes, [context, *decodes[1:]]),
        (prompts, prompts),
        (chunks, [context] * len(chunks)),
    ]
    if long_prefill and (longest := min(tokens, context)) > MAX_PREFILL_LEN:
        batches.append(([longest], [longest]))
    return batches


def _fill(tokens: int, length: int, requests: int) -> list[int]:
    return [min(length, tokens - start) for start in range(0, tokens, length)][:requests]


class _EmptyLayers:
    """One layer of each kind that uses a cache, on zeros."""

    def __init__(self, device: Device, shape: ModelShape) -> None:
        self._device, self._shape = device, shape
        self._range = QuantParams(*self.zeros(2, 1, dtype=torch.float32) + 1)

    def zeros(self, *size: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(size, dtype=dtype or self._shape.dtype, device=self._device.torch_device)

    def kinds(self) -> Iterator[Callable[[Batch], None]]:
        if self._shape.paged:
            yield self._attention
        if self._shape.latent:
            yield self._latent
        if self._shape.recurrent:
            yield self._recurrent

    def _attention(self, batch: Batch) -> None:
        shape = self._shape
        query = self.zeros(batch.num_tokens, shape.num_heads, shape.head_size)
        key = self.zeros(batch.num_tokens, shape.num_kv_heads, shape.head_size)
        cache = allocate_layer(self._device, (shape.page, shape.page), 1)
        step = AttentionMetadata(self._device, batch, _slots(batch))
        for window in {None, shape.window}:
            step.run(AttentionInputs(query, key, key, torch.empty_like(query), cache, 1.0), window)
        if shape.int8_cache:
            cache = allocate_layer(self._device, (shape.page._replace(dtype=torch.int8),) * 2, 1)
            step.run(
                AttentionInputs(
                    query, key, key, torch.empty_like(query), cache, 1.0, [self._range] * 2
                )
            )

    def _latent(self, batch: Batch) -> None:
        shape, tokens = self._shape, batch.num_tokens
        assert shape.latent
        (rank, rope), heads = shape.latent, shape.num_heads
        step, selected = MLAMetadata(self._device, batch, _slots(batch)), None
        if shape.indexer:
            count, size, _ = shape.indexer
            (keys,) = allocate_layer(self._device, (shape.shared_page(size),), 1)
            query, weights = self.zeros(tokens, count, size), self.zeros(tokens, count)
            selected = step.select(query, weights, self.zeros(tokens, size), keys)
        steps = self._range if shape.int8_cache else None
        latents = shape.shared_page(rank)._replace(dtype=torch.int8 if steps else shape.dtype)
        cache = allocate_layer(self._device, (latents, shape.shared_page(rope)), 1)
        query, query_rope = self.zeros(tokens, heads, shape.head_size).tensor_split([-rope], -1)
        up = self.zeros(heads, shape.head_size - rope, rank)
        latent, key_rope = self.zeros(tokens, rank), self.zeros(tokens, 1, rope)
        layer = MLAWeights(up, up.mT, cache, 1.0, steps)
        step.attend(MLATokens(query, query_rope, latent, key_rope, selected), layer)

    def _recurrent(self, batch: Batch) -> None:
        layer, tokens = self._shape.recurrent, batch.num_tokens
        assert layer
        step = MambaMetadata(self._device, StateBatch(batch.query_lens, batch.block_table[:, 0]))
        channels = 2 * layer.key_heads * layer.key_size + layer.value_heads * layer.value_size
        weight, kept = (
            self.zeros(channels, layer.conv_width),
            self.zeros(1, layer.conv_width - 1, channels),
        )
        step.convolve(self.zeros(tokens, channels), weight, None, kept)
        key = self.zeros(tokens, layer.key_heads, layer.key_size, dtype=torch.float32)
        value = self.zeros(tokens, layer.value_heads, layer.value_size, dtype=torch.float32)
        gate = self.zeros(tokens, layer.value_heads, dtype=torch.float32)
        states = self.zeros(1, *value.shape[1:], layer.key_size, dtype=layer.state_dtype)
        step.scan(ScanInputs(key, key, value, gate, gate if layer.delta_rule else None, states))


def _slots(batch: Batch) -> np.ndarray:
    return np.arange(batch.num_tokens) % batch.block_size
