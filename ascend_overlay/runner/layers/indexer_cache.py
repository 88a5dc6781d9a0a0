"""A sparse MLA indexer's keys, in the model's dtype. vLLM packs them in FP8, which NPUs lack."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

from ascend_overlay.runner.layers.mla import MLABackend


class FloatIndexerCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[MLABackend]:
        return MLABackend


def give_float_cache(indexer: Any) -> None:
    config, name = get_current_vllm_config(), indexer.k_cache.prefix
    del config.compilation_config.static_forward_context[name], indexer.indexer_op
    dtype = config.model_config.dtype
    indexer.k_cache = FloatIndexerCache(indexer.head_dim, dtype, name, config.cache_config)
