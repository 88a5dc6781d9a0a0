"""Gathers what a worker tells /metrics: its choices at start-up, and how each step ran.

All of it is read on the host, so a step gains no launch and no wait.
"""

from typing import TYPE_CHECKING

from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.worker.cpu.input_batch import InputBatch

from ascend_overlay.live_metrics import EAGER, REPLAYED, WorkerReport
from ascend_overlay.runner.sample.sampler import SplitSampler

if TYPE_CHECKING:
    from ascend_overlay.runner.model_runner import OverlayModelRunner

_HAS_OUR_FIELDS = hasattr(CUDAGraphStat, "has_prefill")  # unless `step-metrics` is skipped


def worker_report(runner: "OverlayModelRunner") -> WorkerReport:
    """Return what start-up has chosen on this worker."""
    graphs = runner.graph_runner
    return WorkerReport(runner.resolver.choices(), graphs.max_requests() if graphs else 0)


def step_stat(runner: "OverlayModelRunner", batch: InputBatch) -> CUDAGraphStat | None:
    """Describe the step that has just been launched, in the record that vLLM passes on."""
    if not _HAS_OUR_FIELDS:
        return None
    replayed = runner.graph_runner.replayed_tokens if runner.graph_runner else 0
    padded, has_prefill = replayed or batch.num_tokens, bool(batch.is_prefilling_np.any())
    return CUDAGraphStat(
        batch.num_tokens,
        padded,
        padded - batch.num_tokens,
        REPLAYED if replayed else EAGER,
        has_prefill=has_prefill,
        num_host_requests=_count_new_on_host(runner, batch) if has_prefill else 0,
        card_samples=isinstance(runner.sampler, SplitSampler),
    )


def _count_new_on_host(runner: "OverlayModelRunner", batch: InputBatch) -> int:
    """Count the requests whose first token the host samples in this step."""
    if runner.is_pooling_model:
        return 0
    slots, prefill_lens = batch.idx_mapping_np, batch.prefill_len_np
    is_first = batch.is_prefilling_np & (batch.seq_lens.numpy() >= prefill_lens)
    # After a preemption, the prefill also holds the tokens that the request already has.
    is_first &= prefill_lens == runner.req_states.prompt_len.numpy()[slots]
    if isinstance(runner.sampler, SplitSampler):
        is_first &= runner.sampler.on_host[slots]
    return int(is_first.sum())
