"""Tiny gpt-oss and Gemma models, with their real head sizes, and Gemma's with pictures."""

import copy
import random
import re
import string
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_LOCAL, _FULL = "sliding_attention", "full_attention"
_WINDOW = {"sliding_window": 40, "initializer_range": 0.06}
_GEMMA4 = _WINDOW | {"head_dim": 256, "final_logit_softcapping": 30.0}
# As E2B: the last layers read earlier ones' caches, and the local layers have the smaller pages.
_GEMMA4_SHARED = _GEMMA4 | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 4,
    "layer_types": [_LOCAL, _FULL, _LOCAL, _FULL],
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 16,
}
TEXT = {
    "gpt-oss": (
        "gpt_oss",
        _WINDOW
        | {
            "intermediate_size": 64,
            "num_local_experts": 8,
            "num_experts_per_tok": 4,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 150000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 1024,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
            },
        },
    ),
    "gemma2": (
        "gemma2",
        # Caps so low that they change most scores and logits.
        _WINDOW
        | {
            "head_dim": 256,
            "query_pre_attn_scalar": 16,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    "gemma4": ("gemma4_text", _GEMMA4_SHARED),
    # As 26B-A4B: experts, and a global layer with the smaller pages, whose V is its K.
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_key_value_heads": 4,
            "layer_types": [_LOCAL, _FULL],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 4,
            "moe_intermediate_size": 32,
        },
    ),
}

_TOWER = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_MARKS = {
    "pad": "<pad>",
    "bos": "<bos>",
    "eos": "<eos>",
    "image": "<|image|>",
    "video": "<|video|>",
    "boi": "<|image>",
    "eoi": "<image|>",
    "audio": "<|audio|>",
    "boa": "<|audio>",
    "eoa": "<audio|>",
}
_IDS = {role: number for number, role in enumerate(_MARKS)}
# Each is a model type, its text part, and its other fields.
WITH_PICTURES = {
    "gemma3-vl": (
        "gemma3",
        _WINDOW | {"head_dim": 128, "query_pre_attn_scalar": 128, "layer_types": [_LOCAL, _FULL]},
        {
            "vision_config": _TOWER | {"image_size": 84, "patch_size": 14},
            "mm_tokens_per_image": 36,
            **{f"{role}_token_index": _IDS[role] for role in ("image", "boi", "eoi")},
        },
    ),
    # Its pictures have more tokens than its window.
    "gemma4-vl": (
        "gemma4",
        _GEMMA4_SHARED | {"use_bidirectional_attention": "vision"},
        {
            "vision_config": _TOWER
            | {
                "num_key_value_heads": 2,
                "position_embedding_size": 640,
                "default_output_length": 70,
            },
            "audio_config": {
                "hidden_size": 64,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "output_proj_dims": 64,
            },
            **{f"{x}_token_id": _IDS[x] for x in ("image", "video", "boi", "eoi", "audio", "boa")},
            "eoa_token_index": _IDS["eoa"],
        },
    ),
}
# Drawn as text, a mark would be one to transformers.
NO_MARKS = dict.fromkeys(range(len(_MARKS)), -100)


def sharpen(model):
    """Set the weights whose first values would hide a fault, or magnify each rounding."""
    for name, tensor in model.state_dict().items():
        if name.endswith(".sinks"):
            tensor.uniform_(0, 5)
        elif name.endswith("experts.gate_up_proj_bias"):  # a few beyond the limit of 7
            tensor.normal_(0, 0.5)
            tensor[:, :8] = torch.tensor([9.0, 0, 1, 9, 1, -9, -9, 1])
        elif name.endswith("experts.down_proj_bias"):
            tensor.normal_(0, 0.3)
        elif name.endswith("experts.down_proj") and model.config.model_type == "gpt_oss":
            tensor *= 0.3
        elif name.endswith("router.proj.weight"):  # else Gemma 4's experts would all weigh the same
            tensor *= 40
        elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            tensor *= 1.5 * len(tensor) ** -0.5  # as it does not scale its scores
    return model


def build_with_pictures(name, common):
    model_type, text, others = copy.deepcopy(WITH_PICTURES[name])
    config = transformers.AutoConfig.for_model(model_type, text_config=common | text, **others)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if model_type == "gemma3":  # it starts as zeros
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.06)
    return model


def save_with_pictures(model, folder):
    model.save_pretrained(folder)
    tokenizer = _tokenizer(model.config.text_config.vocab_size)
    if model.config.model_type == "gemma4":
        transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(max_soft_tokens=70),
            tokenizer,
            transformers.Gemma4VideoProcessor(),
            audio_seq_length=50,
        ).save_pretrained(folder)
        return
    images = transformers.Gemma3ImageProcessor(size={"height": 84, "width": 84})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=36).save_pretrained(folder)
    # Published checkpoints have one more level in the tower's names.
    old, new = r"vision_tower\.(?!vision_model)", "vision_tower.vision_model."
    tensors = load_file(file := folder / "model.safetensors")
    save_file({re.sub(old, new, key): x.clone() for key, x in tensors.items()}, file)


def _tokenizer(size):
    """One token a byte, after the marks and the runs of line breaks that Gemma 3 looks up."""
    breaks = ["\n" * count for count in range(1, 5)]
    pieces = [*_MARKS.values(), *breaks, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += (f"unused{number}" for number in range(len(pieces), size))
    inner = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    named = {f"{role}_token": mark for role, mark in _MARKS.items()}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named)
    tokenizer.add_tokens(breaks)
    return tokenizer


def prompt(name, *parts, seed):
    """Each part is a picture, a sound's samples, or a number of random letters."""
    text, media = "", {}
    for place, part in enumerate(parts):
        if isinstance(part, int):
            text += "".join(random.Random(seed + place).choices(string.ascii_letters, k=part))
            continue
        kind = "audio" if hasattr(part, "dtype") else "image"
        text += _MARKS["boi" if name == "gemma3-vl" else kind]
        media.setdefault(kind, []).append(part)
    return {"prompt": text} | ({"multi_modal_data": media} if media else {})


@cache
def _reference(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoProcessor.from_pretrained(folder)


@torch.inference_mode()
def reference_logprobs(folder, request, answer, two_way=True):
    """Without `two_way`, a picture's tokens attend causally."""
    model, processor = _reference(str(folder))
    media = request.get("multi_modal_data", {})
    given = {"images": [media["image"]]} if "image" in media else {}
    given |= {"audio": media["audio"]} if "audio" in media else {}
    inputs = dict(processor(text=[request["prompt"]], return_tensors="pt", **given))
    assert inputs["input_ids"][0].tolist() == answer.prompt
    tokens = inputs["input_ids"] = torch.tensor([answer.prompt + answer.tokens[:-1]])
    del inputs["attention_mask"]
    for name in {"token_type_ids", "mm_token_type_ids"} & set(inputs):
        inputs[name] = (tokens == _IDS["image"]).long() * two_way
    logits = model(**inputs, use_cache=False).logits[0, -len(answer.tokens) :]
    return logits.log_softmax(-1)
