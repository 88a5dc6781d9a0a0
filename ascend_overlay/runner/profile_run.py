"""Measures the memory that the largest step needs. vLLM's own profile run skips attention."""

import numpy as np
import torch
from vllm.v1.worker.cpu.logprob import CHUNK_SIZE

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Memory
from ascend_overlay.devices.kernels import MAX_PREFILL_LEN
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.base import cache_kernels, decode_query_len
from ascend_overlay.runner.attention.mamba import MambaKernels
from ascend_overlay.runner.distributed.exchange_choice import gathering_only
from ascend_overlay.runner.model_runner import OverlayModelRunner
from ascend_overlay.runner.sample import start_up
from ascend_overlay.runner.sample.sampler import SplitSampler


@torch.inference_mode()
def profile_memory(runner: OverlayModelRunner) -> Memory:
    """Return the device's memory, with what the model and its cached layers take in one step."""
    device = runner.compute_device
    if runner.prompt_embeds and not runner.uses_inputs_embeds:
        runner.prompt_embeds.confirm(runner.vllm_config)
    device.reset_peak_memory()
    with gathering_only():
        runner.profile_run()
    if runner.is_last_pp_rank and not runner.is_pooling_model:
        _profile_sampling(runner)
    model = device.memory()

    device.reset_peak_memory()
    layers = runner.compilation_config.static_forward_context.values()
    distinct = {kernels.key: kernels for layer in layers if (kernels := cache_kernels(layer))}
    block_size = runner.cache_config.block_size
    for number, (query_lens, context_lens) in enumerate(_largest_batches(runner)):
        # Every entry names block 0, so a cache of one block stands for any context.
        table = np.zeros((len(query_lens), max(context_lens) // block_size + 1), np.int32)
        batch = Batch(np.array(query_lens), np.array(context_lens), table, block_size)
        for kernels in distinct.values():
            if number == 0 and isinstance(kernels, MambaKernels):  # to which a draft is no request
                num_reqs = min(len(batch), runner.max_num_reqs)
                kernels.profile_decodes(num_reqs, cdiv(len(batch), num_reqs))
            else:
                kernels.profile(batch)
    attention = device.memory()
    # Added, as the model's activations are alive while attention runs.
    return attention._replace(transient=model.transient + attention.transient)


def _profile_sampling(runner: OverlayModelRunner) -> None:
    def hidden_states(most_rows: int) -> torch.Tensor:
        size = min(most_rows, runner.max_num_tokens), runner.model_config.get_hidden_size()
        return torch.zeros(size, dtype=runner.dtype, device=runner.compute_device.torch_device)

    # Prompt logprobs may ask for more rows of logits at once than any batch does.
    num_rows = runner.max_num_reqs * decode_query_len(runner.vllm_config)
    runner.model.compute_logits(hidden_states(max(CHUNK_SIZE, num_rows)))
    if isinstance(runner.sampler, SplitSampler):
        logits = runner.model.inner.compute_logits(hidden_states(num_rows))
        start_up.profile(runner.sampler.card, logits, runner.model_config.max_logprobs)


def _largest_batches(runner: OverlayModelRunner) -> list[tuple[list[int], list[int]]]:
    """Return the query and context lengths of each phase's largest step. Decodes are first."""
    num_reqs, num_tokens, context = runner.max_num_reqs, runner.max_num_tokens, runner.max_model_len

    def fill(length: int) -> list[int]:
        lengths = [min(length, num_tokens - start) for start in range(0, num_tokens, length)]
        return lengths[:num_reqs]

    decodes = [1] * min(num_tokens, num_reqs * decode_query_len(runner.vllm_config))
    prompts = fill(min(context, MAX_PREFILL_LEN))
    chunks = fill(max(context - 1, 1))
    batches = [
        (decodes, [context, *decodes[1:]]),
        (prompts, prompts),
        (chunks, [context] * len(chunks)),
    ]
    longest = min(num_tokens, context)
    if longest > MAX_PREFILL_LEN and not runner.compute_device.is_host:  # which runs it as a chunk
        batches.append(([longest], [longest]))
    return batches
