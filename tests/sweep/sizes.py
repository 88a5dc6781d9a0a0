"""Shrinks the default config of any of transformers' architectures."""

import copy

LAYERS, VOCABULARY = 4, 512

# A config's field gets the size beside its name, if the config has that field.
_TEXT_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "hidden_size n_embd d_model word_embed_proj_dim embedding_size",
    192: "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp encoder_ffn_dim "
    "decoder_ffn_dim dense_intermediate_size prefix_dense_intermediate_size block_ff_dim",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers "
    "num_attention_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "linear_num_value_heads index_n_heads swa_num_attention_heads",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts "
    "num_experts_per_token linear_num_key_heads encoder_layers decoder_layers",
    64: "head_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank o_lora_rank",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group",
    40: "sliding_window attention_chunk_size local_attention",
    128: "index_topk",
    32: "mamba_chunk_size chunk_size hidden_size_per_layer_input rotary_dim",
    0: "num_nextn_predict_layers num_mtp_layers",
}
_TOWER_SIZES = {
    128: "hidden_size embed_dim d_model intermediate_size encoder_ffn_dim",
    2: "depth num_hidden_layers encoder_layers num_heads num_attention_heads num_key_value_heads "
    "encoder_attention_heads",
    64: "head_dim",
    256: "out_hidden_size output_dim",
}
# Special tokens have these ids in every fixture. A role has several names.
ROLES = {
    3: "image context_image",
    4: "video",
    5: "vision_start boi start_image image_start vision_bos",
    6: "vision_end eoi end_image image_end vision_eos",
    7: "audio",
    8: "audio_bos boa audio_start",
    9: "audio_eos eoa audio_end",
}


def small_config(config_class, changes_by_type, changes):
    """In both kinds of changes, `...` drops a field."""
    fields = merged(_shrunk(config_class(), _TEXT_SIZES, changes_by_type), changes)
    return config_class(**_without_dropped(fields))


def merged(fields, changes):
    for name, value in copy.deepcopy(changes).items():
        both = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = merged(fields[name], value) if both else value
    return fields


def _shrunk(config, sizes, changes_by_type):
    fields = config.to_dict()
    depth = getattr(config, "num_hidden_layers", None)
    for size, names in sizes.items():
        fields |= {name: size for name in names.split() if type(fields.get(name)) is int}
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == depth and sizes is _TEXT_SIZES:
            fields[name] = _few_layers(value, name)
        elif name == "layer_types" and value:  # a tower's
            fields[name] = value[: fields.get("num_hidden_layers")]
        elif name == "per_layer_config":  # transformers derives it anew
            fields[name] = ...
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            role = name.partition("_token")[0]
            ids = (number for number, roles in ROLES.items() if role in roles.split())
            fields[name] = next(ids, {"bos": 1, "eos": 2}.get(role, 0))
    if "factor" not in str(fields.get("rope_parameters")) and fields.get("max_position_embeddings"):
        fields["max_position_embeddings"] = min(fields["max_position_embeddings"], 4096)
    if fields.get("kv_lora_rank"):  # MLA keeps its real head sizes
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        if "head_dim" in fields:
            fields["head_dim"] = config.head_dim
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "to_dict"):
            is_text = name in ("text_config", "thinker_config", "llm_config")
            fields[name] = _shrunk(part, _TEXT_SIZES if is_text else _TOWER_SIZES, changes_by_type)
    fields.pop("transformers_version", None)
    return merged(fields, changes_by_type.get(config.model_type, {}))


def _few_layers(values, name):
    """The first layers, the last of them replaced by any kinds that come only later."""
    if size := next((n for n, names in _TEXT_SIZES.items() if name in names.split()), None):
        return [size] * LAYERS
    kept = values[:LAYERS]
    later = [x for x in dict.fromkeys(values) if x not in kept] if type(kept[0]) is str else []
    return kept[: LAYERS - len(later)] + later


def _without_dropped(fields):
    kept = {name: value for name, value in fields.items() if value is not ...}
    return {name: _without_dropped(x) if isinstance(x, dict) else x for name, x in kept.items()}
