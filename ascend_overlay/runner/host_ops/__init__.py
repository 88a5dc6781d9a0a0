"""Implements in numpy the functions of `vllm._cpu_ops` that the standalone CPU runner calls.

Only a CPU build of vLLM compiles them. Names and parameters are vLLM's, and every tensor is on
the host. `idx_mapping` gives, for each request of the batch, its row in the tables that persist
between steps; `query_start_loc` gives where its tokens start in the flattened batch.
"""

from ascend_overlay.runner.host_ops.batch_inputs import (
    combine_sampled_and_draft_tokens_cpu,
    get_prompt_logprobs_token_ids_cpu,
    post_update_cpu,
    prepare_mrope_positions_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_prefill_inputs_cpu,
)
from ascend_overlay.runner.host_ops.block_tables import (
    compute_slot_mapping_cpu,
    gather_block_table_cpu,
)
from ascend_overlay.runner.host_ops.gumbel import gumbel_sample_cpu
from ascend_overlay.runner.host_ops.logit_bias import apply_logit_bias_cpu

__all__ = [
    "apply_logit_bias_cpu",
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_mrope_positions_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]
