"""Sets vLLM up for engines that exchange tokens for their experts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The model types whose own sequence parallelism was compared with transformers. In the Transformers
# backend it gives wrong text, as each worker has other tokens for its slice of a shared expert.
_SPLIT_THEIR_TOKENS = {"deepseek_v3", "deepseek_v32", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"}
# vLLM has no flag for sequence parallelism, but leaves it off with this backend, which never runs.
_WITHOUT_SEQUENCE_PARALLELISM = "flashinfer_nvlink_two_sided"


def configure_engines(config: "VllmConfig") -> None:
    """Let the engines agree on the hosts, and leave it to the exchange to split other models."""
    parallel, model = config.parallel_config, config.model_config
    parallel.disable_nccl_for_dp_synchronization = True  # or every step would wait for the last
    if parallel.use_sequence_parallel_moe and (
        model.hf_text_config.model_type not in _SPLIT_THEIR_TOKENS
        or model.using_transformers_backend()
    ):
        parallel.all2all_backend = _WITHOUT_SEQUENCE_PARALLELISM
