"""Measures the memory that the largest step needs. vLLM's own profile run skips attention."""

from typing import Any

import numpy as np
import torch
from vllm.v1.worker.cpu.logprob import CHUNK_SIZE

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device, Memory
from ascend_overlay.devices.kernels import MAX_PREFILL_LEN, AttentionInputs, ModelShape
from ascend_overlay.kv_cache.layer_cache import allocate_layer
from ascend_overlay.runner.attention_step import AttentionStep


@torch.inference_mode()
def profile_memory(runner: Any, device: Device, shape: ModelShape) -> Memory:
    device.reset_peak_memory()
    runner.profile_run()
    if runner.is_last_pp_rank:
        # Prompt logprobs ask for more rows of logits at once than any batch does.
        rows = min(CHUNK_SIZE, runner.max_num_tokens)
        runner.model.compute_logits(_zeros(device, shape, rows, shape.hidden_size))
    model = device.memory()

    device.reset_peak_memory()
    limits = runner.max_num_reqs, runner.max_num_tokens, runner.max_model_len
    for query_lens, context_lens in _largest_batches(*limits):
        _attend(device, shape, np.array(query_lens), np.array(context_lens))
    attention = device.memory()
    # Added, as the model's activations are alive while attention runs.
    return attention._replace(transient=model.transient + attention.transient)


def _largest_batches(requests: int, tokens: int, context: int) -> list[tuple[list[int], list[int]]]:
    """For each kernel, the most requests and tokens that a step allows, and the longest context."""
    decodes = [1] * min(requests, tokens)
    prompts = _fill(tokens, min(context, MAX_PREFILL_LEN), requests)
    chunks = _fill(tokens, max(context - 1, 1), requests)
    return [
        (decodes, [context, *decodes[1:]]),
        (prompts, prompts),
        (chunks, [context] * len(chunks)),
    ]


def _fill(tokens: int, length: int, requests: int) -> list[int]:
    return [min(length, tokens - start) for start in range(0, tokens, length)][:requests]


def _attend(
    device: Device, shape: ModelShape, query_lens: np.ndarray, context_lens: np.ndarray
) -> None:
    # Every entry names block 0, so a cache of one block stands for any context.
    table = np.zeros((len(query_lens), context_lens.max() // shape.block_size + 1), dtype=np.int32)
    batch = Batch(query_lens, context_lens, table, shape.block_size)
    query = _zeros(device, shape, batch.num_tokens, shape.num_heads, shape.head_size)
    key = _zeros(device, shape, batch.num_tokens, shape.num_kv_heads, shape.head_size)
    cache = allocate_layer(device, shape, 1)
    step = AttentionStep(device, batch, np.arange(batch.num_tokens) % shape.block_size)
    step.run(AttentionInputs(query, key, key, torch.empty_like(query), cache, 1.0))


def _zeros(device: Device, shape: ModelShape, *size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=shape.dtype, device=device.torch_device)
