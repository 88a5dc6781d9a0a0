"""Maps the tensor names of a DeepSeek-V4 checkpoint to the names in our model.

DeepSeek and ModelSlim write `layers.3.attn.indexer.compressor.wgate.weight`. transformers holds it
as `model.layers.3.self_attn.compressor.indexer.gate_proj.weight`, and saves a mixture of the two.
"""

import re

MTP_LAYER = "mtp.0"
_SEGMENTS = {
    "embed": "embed_tokens",
    "head": "lm_head",
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    # The rest are transformers' own.
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "sinks": "attn_sink",
    "position_bias": "ape",
    "attn_hc": "hc_attn",
    "ffn_hc": "hc_ffn",
}
# Applied in this order, once the segments are ours.
_PATHS = {
    r"\b(hc_(?:attn|ffn|head))(?:_|\.hc_)(fn|base|scale)$": r"\1.\2",
    r"\bcompressor\.indexer\b": "indexer.compressor",
    r"\bindexer\.compressor\.(?:scorer\.)?(wq_b|weights_proj)\b": r"indexer.\1",
    r"\bcompressor\.gate_proj\b": "compressor.wgate",
    r"\bcompressor\.kv_norm\b": "compressor.norm",
    r"\bself_attn\.norm\b": "self_attn.kv_norm",
    r"^kv_norm\b": "norm",
    r"\bemb\.tok_emb\b": "embed_tokens",
    r"\bgate\.bias$": "gate.e_score_correction_bias",
}


def module_name(name: str) -> str:
    """Return our name for a tensor or a layer. Those of the MTP layer go on beginning with mtp."""
    name = ".".join(_SEGMENTS.get(x, x) for x in name.removeprefix("model.").split("."))
    for pattern, replacement in _PATHS.items():
        name = re.sub(pattern, replacement, name)
    return name if name.partition(".")[0] in ("lm_head", "mtp") else f"model.{name}"
