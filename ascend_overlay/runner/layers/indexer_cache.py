"""Keeps an MLA indexer's keys in the model's dtype. vLLM packs them in FP8, which NPUs lack."""

from vllm.config import get_current_vllm_config
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache, Indexer

from ascend_overlay.runner.attention.mla import MLABackend, NoopMLAImpl


class FloatIndexerCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[MLABackend]:
        return MLABackend


def give_float_cache(indexer: Indexer) -> None:
    """Replace an indexer's cache by ours, and drop its compiled operator."""
    config = get_current_vllm_config()
    name = indexer.k_cache.prefix
    del config.compilation_config.static_forward_context[name]
    del indexer.indexer_op
    dtype = config.model_config.dtype
    indexer.k_cache = FloatIndexerCache(indexer.head_dim, dtype, name, config.cache_config)
    indexer.k_cache.impl = NoopMLAImpl()
