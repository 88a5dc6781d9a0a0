from typing import Any

from ascend_overlay.patches.vllm_classes import STATIC_FORWARD_CONTEXT, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.mla import DeviceMLAWrapper

    register_oot(DeviceMLAWrapper)


def _probe() -> Evidence:
    import torch
    from transformers import DeepseekV32Config
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer

    from ascend_overlay.patches import layer_probing as probing

    sizes = {"q_lora_rank": 128, "index_topk": 8, "index_n_heads": 2, "first_k_dense_replace": 1}
    deepseek = DeepseekV32Config(architectures=["DeepseekV32ForCausalLM"], **sizes, **probing.SIZES)
    with probing.on_our_platform(deepseek) as config:
        top_k = torch.zeros(probing.TOKENS, deepseek.index_topk, dtype=torch.int32)
        layer = DeepseekV2DecoderLayer(config, "model.layers.0", topk_indices_buffer=top_k)
        probing.load_dummy_weights(config, layer)
        inputs = torch.arange(probing.TOKENS), torch.ones(probing.TOKENS, deepseek.hidden_size)
        places = "model_executor/layers/sparse_attn_indexer", "model_executor/layers/quantization/"
        with probing.forward_context(config):
            return probing.fails_in(
                "the profile run of sparse MLA", lambda: layer.self_attn(*inputs, None), *places
            )


PATCH = Patch(
    id="latent-kernels",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        "vllm.model_executor.layers.mla:"
        "MultiHeadLatentAttentionWrapper.register_oot[MultiHeadLatentAttentionWrapper]": _register
    },
    versions=">=0.34.0",
    reason=(
        "DeepSeek models cannot use their compressed cache: vLLM's MLA layer and sparse indexer "
        "call CUDA kernels, the indexer in FP8."
    ),
    remove_when="vLLM's MLA layer and indexer leave all their kernels to the backend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
    relies_on=(
        STATIC_FORWARD_CONTEXT,
        *members(
            "vllm.model_executor.layers.attention.mla_attention:MLAAttention",
            "kv_cache",
            "kv_cache_dtype",
            "layer_name",
            "process_weights_after_loading",  # sets W_UK_T and W_UV by name
            "scale",
        ),
        *members(
            "vllm.model_executor.models.deepseek_v2:Indexer",
            "forward",  # calls wk_weights_proj, which a helper sets
            "head_dim",
            "indexer_op",
            "k_cache",
            "k_norm",
            "n_head",
            "topk_tokens",
            "wq_b",
        ),
    ),
)
