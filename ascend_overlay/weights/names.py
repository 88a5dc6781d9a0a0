"""Maps a checkpoint's tensor names to vLLM's. Rules match whole path segments."""

import re
from collections.abc import Callable, Container

from ascend_overlay.weights.deepseek_v4_names import module_name

# vLLM's multimodal models and transformers' nest their parts the other way round.
_PREFIXES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("language_model", "lm_head"): ("lm_head",),
    ("language_model", "model"): ("model",),
    ("model", "language_model"): ("model",),
    ("model", "visual"): ("visual",),
    ("model", "embedding"): ("model", "embed_tokens"),
    ("thinker", "lm_head"): ("lm_head",),
    ("thinker", "model"): ("model",),
}
# Other spellings of a layer's parts, each with the segment that comes before its number.
_NUMBERED = {
    ("experts", "w1"): "gate_proj",
    ("experts", "w2"): "down_proj",
    ("experts", "w3"): "up_proj",
    ("layers", "attn"): "self_attn",
}
# A packed tensor goes by the name of the float one that it stands for.
_PACKED = {
    "qweight": "weight",
    "weight_packed": "weight",
    "gate_up_proj_blocks": "gate_up_proj",
    "down_proj_blocks": "down_proj",
}
_WRAPPERS = {"mla_attn", "mtp_block", "routed_experts"}  # modules of vLLM's own

# Each of vLLM's fused layers, and how many of its segments each checkpoint layer fills.
FUSED = {
    "qkv_proj": {"q_proj": 1, "k_proj": 1, "v_proj": 1},
    "gate_up_proj": {"gate_proj": 1, "up_proj": 1},
    "fused_qkv_a_proj": {"q_a_proj": 1, "kv_a_proj_with_mqa": 1},
    "wk_weights_proj": {"wk": 1, "weights_proj": 1},
    "in_proj_qkvz": {"in_proj_qkv": 3, "in_proj_z": 1},
    "in_proj_ba": {"in_proj_b": 1, "in_proj_a": 1},
}
STACKED = {"w13_weight": ("gate_proj", "up_proj"), "w2_weight": ("down_proj",)}  # over all experts

# The KV cache scales and offsets under an attention layer. vLLM has no parameters for these.
CACHE_RANGES = {
    "key": ("k_proj.kv_cache_scale", "k_proj.kv_cache_offset"),
    "value": ("v_proj.kv_cache_scale", "v_proj.kv_cache_offset"),
    "latent": ("fa_k.scale", "fa_k.offset"),
}
FP8_CACHE_RANGES = ("k_scale", "v_scale", "kv_scale", "k_proj.k_scale", "v_proj.v_scale")
UNUSED_RANGES = ("fa_q.scale", "fa_q.offset", "fa_v.scale", "fa_v.offset", "q_scale")
INDEXER_ROTATIONS = ("indexer.q_rot", "indexer.k_rot")
# MLA folds the first into its queries, and the indexer fuses the next as floats. A classifier's
# head has a dtype of its own.
IN_FLOATS = ("kv_b_proj", "wk", "weights_proj", "wk_weights_proj", "score")
TIED_HEAD = "lm_head.weight"
HASH_TABLE = "tid2eid"  # each token id's experts, in DeepSeek-V4

_FUSED_INTO = {part: whole for whole, parts in FUSED.items() for part in parts}
_STACKED_INTO = {part: whole for whole, parts in STACKED.items() for part in parts}
_FUSED_ON_DISK = {
    "gate_up_proj": "w13_weight",
    "down_proj": "w2_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj_bias": "w2_bias",
}
_ON_DISK = {ours: stored for stored, ours in _FUSED_ON_DISK.items()}
_EXPERT = re.compile(r"(?<![^.])experts\.(?:\d+\.(\w+)\.weight|(\w+))$")


def normalize(name: str) -> str:
    """Return the spelling of a name on which a checkpoint and every vLLM model agree."""
    segments = tuple(segment for segment in name.split(".") if segment not in _WRAPPERS)
    while segments[:2] in _PREFIXES:
        segments = _PREFIXES[segments[:2]] + segments[2:]
    pairs = zip(("", "", *segments), segments, strict=False)
    return unpacked(".".join(_NUMBERED.get(pair, pair[1]) for pair in pairs))


def normalizer_for(names: Container[str]) -> Callable[[str], str]:
    """Return what normalizes the names of the checkpoint that has these tensors."""
    is_deepseek_v4 = "embed.weight" in names  # whose spellings mean other things in other models
    return (lambda name: normalize(module_name(name))) if is_deepseek_v4 else normalize


def unpacked(name: str) -> str:
    """Return the name that a packed tensor would have in a float checkpoint."""
    path, dot, leaf = name.rpartition(".")
    return path + dot + _PACKED.get(leaf, leaf)


def fuse(name: str) -> str:
    """Return the name of the vLLM parameter that holds a checkpoint's tensor, fused or not."""
    name = normalize(name)
    if expert := _EXPERT.search(name):
        stacked = _STACKED_INTO.get(expert[1]) or _FUSED_ON_DISK.get(expert[2])
        return f"{name[: expert.start()]}experts.{stacked}" if stacked else name
    *path, leaf = name.split(".")
    if path and path[-1] in _FUSED_INTO:
        path[-1] = _FUSED_INTO[path[-1]]
    return ".".join([*path, leaf])


def parts_of(layer: str) -> dict[str, int]:
    """Return the checkpoint layers of a fused layer, with the number of segments of each."""
    parent, dot, leaf = normalize(layer).rpartition(".")
    return {parent + dot + part: count for part, count in FUSED.get(leaf, {}).items()}


def stored_forms(parameter: str, num_experts: int) -> list[list[str]]:
    """Return a checkpoint's names for one of vLLM's parameters: in parts, and whole."""
    layer, _, leaf = normalize(parameter).rpartition(".")
    parts = [f"{part}.{leaf}" for part in parts_of(layer)]
    if leaf in STACKED:
        parts = [f"{layer}.{n}.{part}.weight" for n in range(num_experts) for part in STACKED[leaf]]
    return [parts, [f"{layer}.{_ON_DISK.get(leaf, leaf)}"]]


def layer_number(name: str) -> int | None:
    """Return the index of the decoder layer that holds a tensor, or None if none does."""
    found = re.match(r"model\.layers\.(\d+)\.", normalize(name))
    return int(found[1]) if found else None
