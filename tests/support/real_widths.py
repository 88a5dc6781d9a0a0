"""Published models, cut to one layer of each kind, and the bytes that their decode steps need."""

import copy
import json
import math
import struct
from typing import NamedTuple

import torch
import transformers

from tests.support.exports import DESCRIPTION
from tests.support.families import FAMILIES, MROPE
from tests.support.models import letter_tokenizer
from tests.support.vision import _TOKEN_IDS, VISION, _processor

FULL, LOCAL, LINEAR, MAMBA = "full_attention", "sliding_attention", "linear_attention", "mamba"
BOTH_CHIPS = ("310p", "a2")


class Model(NamedTuple):
    model_type: str
    layers: dict  # how many of each kind the whole model has
    widths: dict
    chips: tuple = BOTH_CHIPS
    context: int = 1024
    tower: str | None = None  # a key of VISION. It is tiny, as a decode step does not run it.
    attention_label: str | None = None  # ModelSlim's
    mlp_label: str | None = None
    int8_cache: bool = False


def _widths(hidden, inner, heads, kv_heads, head_dim, vocabulary=151936, tied=False, **others):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
    } | others


def _experts(count, top, inner, shared=None):
    sizes = {"num_experts": count, "num_experts_per_tok": top, "moe_intermediate_size": inner}
    return sizes | ({"shared_expert_intermediate_size": shared} if shared else {})


def _delta(value_heads):
    return {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}


def _deepseek(tiny, **widths):
    own = {"rope_parameters": FAMILIES[tiny][1]["rope_parameters"], "first_k_dense_replace": 1}
    return own | widths


_QWEN3_5 = {key: FAMILIES["qwen3.5"][1][key] for key in ("rope_parameters", "mamba_ssm_dtype")}
_QWEN3 = Model("qwen3", {FULL: 28}, _widths(2048, 6144, 16, 8, 128, tied=True))
_QWEN3_MOE = Model("qwen3_moe", {FULL: 48}, _widths(2048, 6144, 32, 4, 128) | _experts(128, 8, 768))
_V3 = Model(
    "deepseek_v3",
    {"dense": 3, "experts": 58},
    _widths(7168, 18432, 128, 128, 64, 129280)
    | _deepseek("deepseek-v3", q_lora_rank=1536, n_routed_experts=256, n_shared_experts=1)
    | {"num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4}
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    chips=("a2",),  # one 310P cannot take its 128 heads
)
_DYNAMIC, _INT4 = "W8A8_DYNAMIC", "W4A8_DYNAMIC"

# Small members of each family, in which the weights hide the least.
MODELS = {
    "Llama-3.2-1B": Model("llama", {FULL: 16}, _widths(2048, 8192, 32, 8, 64, 128256, True)),
    "Qwen2.5-1.5B": Model("qwen2", {FULL: 28}, _widths(1536, 8960, 12, 2, 128, tied=True)),
    "Qwen3-1.7B": _QWEN3,
    "Mistral-7B-v0.1": Model(
        "mistral",
        {LOCAL: 32},
        _widths(4096, 14336, 32, 8, 128, 32000, sliding_window=4096),
        context=5120,
    ),
    "Ministral-8B": Model(
        "ministral",
        {FULL: 9, LOCAL: 27},
        _widths(4096, 12288, 32, 8, 128, 131072, sliding_window=32768),
    ),
    "Gemma-3-1B": Model(
        "gemma3_text",
        {LOCAL: 22, FULL: 4},
        _widths(1152, 6912, 4, 1, 256, 262144, True, sliding_window=512),
        chips=("a2",),
    ),
    "Qwen1.5-MoE-A2.7B": Model(
        "qwen2_moe", {FULL: 24}, _widths(2048, 5632, 16, 16, 128) | _experts(60, 4, 1408, 5632)
    ),
    "Qwen3-30B-A3B": _QWEN3_MOE,
    "Qwen3-Next-80B-A3B": Model(
        "qwen3_next",
        {LINEAR: 36, FULL: 12},
        _widths(2048, 5120, 16, 2, 256) | _delta(32) | _experts(512, 10, 512, 512),
    ),
    "Qwen3.5-4B": Model(
        "qwen3_5_text",
        {LINEAR: 24, FULL: 8},
        _widths(2560, 9216, 16, 4, 256, 248320, True) | _delta(32) | _QWEN3_5,
    ),
    "Qwen3.5-35B-A3B": Model(
        "qwen3_5_moe_text",
        {LINEAR: 30, FULL: 10},
        _widths(2048, 512, 16, 2, 256, 248320) | _delta(32) | _experts(256, 8, 512, 512) | _QWEN3_5,
    ),
    "Granite-4.0-H-Tiny": Model(
        "granitemoehybrid",
        {MAMBA: 36, "attention": 4},
        _widths(1536, 512, 12, 4, 128, 100352, True, position_embedding_type="nope")
        | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128}
        | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024},
    ),
    "DeepSeek-V2-Lite": Model(
        "deepseek_v2",
        {"dense": 1, "experts": 26},
        _widths(2048, 10944, 16, 16, 64, 102400)
        | _deepseek("deepseek-v2", q_lora_rank=None, n_routed_experts=64, n_shared_experts=2)
        | {"num_experts_per_tok": 6, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1},
    ),
    "DeepSeek-V3": _V3,
    "DeepSeek-V3.2": _V3._replace(model_type="deepseek_v32", context=4096),
    "Qwen2.5-VL-3B": Model(
        "qwen2_5_vl",
        {FULL: 36},
        _widths(2048, 11008, 16, 2, 128, tied=True)
        | {"rope_parameters": MROPE | {"mrope_section": [16, 24, 24]}},
        tower="qwen2.5-vl",
    ),
    "Qwen3-VL-2B": _QWEN3._replace(
        model_type="qwen3_vl",
        widths=_QWEN3.widths | {"rope_parameters": VISION["qwen3-vl"][1]["rope_parameters"]},
        tower="qwen3-vl",
    ),
    "Qwen3-1.7B-W8A8": _QWEN3._replace(attention_label="W8A8", mlp_label=_DYNAMIC),
    "Qwen3-1.7B-W4A8": _QWEN3._replace(attention_label=_INT4, mlp_label=_INT4),
    "Qwen3-1.7B-W8A8-C8": _QWEN3._replace(
        attention_label="W8A8", mlp_label="W8A8", int8_cache=True, chips=("a2",)
    ),
    "Qwen3-30B-A3B-W8A8": _QWEN3_MOE._replace(attention_label="W8A8", mlp_label=_DYNAMIC),
    "Qwen3-30B-A3B-W4A8": _QWEN3_MOE._replace(attention_label="W8A8", mlp_label=_INT4),
    "DeepSeek-V3-W8A8-FA": _V3._replace(
        attention_label=_DYNAMIC, mlp_label=_DYNAMIC, int8_cache=True
    ),
}


class Needs:
    """The bytes that a decode step cannot do without, by transformers' own layers."""

    def __init__(self, model, chip):
        self._model, self._chip = model, chip
        self.config = _text_config(model)
        with torch.device("meta"):
            self.shapes = {
                f"model.{name}": tuple(tensor.shape)
                for name, tensor in transformers.AutoModel.from_config(self.config)
                .state_dict()
                .items()
            }

    def head(self):
        return 2 * self.config.vocab_size * self.config.hidden_size

    def layer(self, number, batch, context, active_experts):
        """Its weights, with only the experts that have a token, and its part of the cache."""
        total = 0
        for name, shape in self.shapes.items():
            if name.startswith(f"model.layers.{number}."):
                is_routed = len(shape) == 3 and "conv1d" not in name
                assert active_experts or not is_routed, "no grouped matmul ran"
                values = active_experts * math.prod(shape[1:]) if is_routed else math.prod(shape)
                total += values * {None: 2, _INT4: 0.5}.get(_label(self._model, name, shape), 1)
        return total + batch * self._cache(list(self._model.layers)[number], context)

    def _cache(self, kind, context):
        """What one request needs of a layer's cache. A recurrent state is read and then written."""
        c, size = self.config, 1 if self._model.int8_cache else 2
        if kind == LINEAR:
            keys = c.linear_num_key_heads * c.linear_key_head_dim
            values = c.linear_num_value_heads * c.linear_value_head_dim
            state = 4 if getattr(c, "mamba_ssm_dtype", None) == "float32" else 2
            inputs = (2 * keys + values) * (c.linear_conv_kernel_dim - 1)
            return 2 * (values * c.linear_key_head_dim * state + 2 * inputs)
        if kind == MAMBA:
            values = c.mamba_n_heads * c.mamba_d_head
            inputs = (values + 2 * c.mamba_n_groups * c.mamba_d_state) * (c.mamba_d_conv - 1)
            return 2 * 2 * (values * c.mamba_d_state + inputs)
        if not hasattr(c, "kv_lora_rank"):
            seen = min(context, c.sliding_window) if kind == LOCAL else context
            return seen * 2 * c.num_key_value_heads * c.head_dim * size
        if self._chip == "310p":  # which caches whole keys and values
            head = c.qk_nope_head_dim + c.qk_rope_head_dim + c.v_head_dim
            return context * c.num_attention_heads * head * 2
        token = c.kv_lora_rank * size + 2 * c.qk_rope_head_dim
        if hasattr(c, "index_topk"):
            return min(context, c.index_topk) * token + context * c.index_head_dim * 2
        return context * token


def save(model, folder):
    """Write what vLLM needs to load the model. Only a quantized one has a weights file."""
    config = _text_config(model)
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if model.tower:
        tower = VISION[model.tower][2] | {"out_hidden_size": config.hidden_size}
        tied = {"tie_word_embeddings": config.tie_word_embeddings}
        config = transformers.AutoConfig.for_model(
            model.model_type, text_config=config.to_dict(), vision_config=tower, **_TOKEN_IDS | tied
        )
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        _processor(model.model_type, config.vision_config.patch_size).save_pretrained(folder)
    else:
        letter_tokenizer().save_pretrained(folder)
    config.architectures, config.dtype = [classes[type(config)].__name__], torch.bfloat16
    config.save_pretrained(folder)
    if model.mlp_label:
        _save_quantized(model, folder)


def _text_config(model):
    own = {"num_hidden_layers": len(model.layers), "bos_token_id": 0, "eos_token_id": 0}
    if len(model.layers) > 1 and "dense" not in model.layers:
        own["layer_types"] = list(model.layers)
    model_type = f"{model.model_type}_text" if model.tower else model.model_type
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(model.widths) | own)


def _label(model, name, shape):
    if (
        len(shape) < 2
        or ".layers." not in name
        or name.endswith(("gate.weight", "kv_b_proj.weight"))
    ):
        return None
    return model.attention_label if ".self_attn." in name else model.mlp_label


def _save_quantized(model, folder):
    needs, found = Needs(model, "a2"), {}
    config, shapes = needs.config, needs.shapes
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    for name, shape in shapes.items():
        if (label := _label(model, name, shape)) is None:
            found[name] = "FLOAT", "BF16", shape
        elif len(shape) == 2:
            found |= _quantized(name.removesuffix(".weight"), label, *shape)
        else:  # transformers stacks the experts, and joins two of their matrices
            path, _, stacked = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
            for layer in (f"{path}.{n}.{part}" for n in range(shape[0]) for part in parts):
                found |= _quantized(layer, label, shape[1] // len(parts), shape[2])
    for number in range(len(model.layers) * model.int8_cache):
        attention = f"model.layers.{number}.self_attn"
        if hasattr(config, "kv_lora_rank"):
            found[f"{attention}.fa_k.scale"] = "FAQuant", "F32", (1, 1)
            found[f"{attention}.fa_k.offset"] = "FAQuant", "I8", (1, 1)
            continue
        for part in "kv":
            for suffix in "scale", "offset":
                channels = (config.num_key_value_heads * config.head_dim,)
                found[f"{attention}.{part}_proj.kv_cache_{suffix}"] = "C8", "F32", channels
    (folder / DESCRIPTION).write_text(json.dumps({name: x[0] for name, x in found.items()}))
    _write_with_holes(folder / "quant_model_weights.safetensors", found)


def _quantized(layer, label, rows, columns):
    parts = {"weight": ("I8", (rows // 2 if label == _INT4 else rows, columns))}
    if label == "W8A8":
        parts |= {"input_scale": ("F32", (1,)), "input_offset": ("F32", (1,))}
        parts |= {"deq_scale": ("F32", (rows,)), "quant_bias": ("I32", (rows,))}
    else:
        parts["weight_scale"] = "F32", (rows, 1)
    return {f"{layer}.{suffix}": (label, *part) for suffix, part in parts.items()}


def _write_with_holes(path, tensors):
    """A safetensors file that holds only scales and small floats. The rest takes no disk."""
    header, end = {}, 0
    for name, (_, dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"I8": 1, "BF16": 2}.get(dtype, 4)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    generator = torch.Generator().manual_seed(0)
    with path.open("wb") as file:
        first = file.write(struct.pack("<Q", len(text)) + text)
        for name, (_, dtype, shape) in tensors.items():
            file.seek(first + header[name]["data_offsets"][0])
            if name.endswith("scale"):
                file.write(struct.pack("<f", 2**-6) * math.prod(shape))
            elif dtype == "BF16" and math.prod(shape) < 2**19:
                values = torch.randn(shape, generator=generator) / 50
                file.write(values.bfloat16().view(torch.uint8).numpy())
        file.truncate(first + end)
