"""Tiny vision-language checkpoints with their processors, and transformers as their reference."""

import copy
import random
import string
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.families import MROPE, QWEN3_5, SHARED_EXPERTS
from tests.support.models import COMMON, MARKS, letter_tokenizer, unsettle

IMAGE = "".join(MARKS[i] for i in (1, 3, 2))
_TOKEN_IDS = {
    "vision_start_token_id": 1,
    "vision_end_token_id": 2,
    "image_token_id": 3,
    "video_token_id": 4,
}
_TEXT = {"head_dim": 128, "hidden_size": 256, "num_attention_heads": 2, "initializer_range": 0.07}
_TOWER = {"depth": 2, "num_heads": 2, "intermediate_size": 108, "initializer_range": 0.07}
_QWEN3_TOWER = _TOWER | {"hidden_size": 144, "num_position_embeddings": 64}  # heads of 72
_QWEN3_5_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": []}

# Each is a model type, its text part and its vision part.
VISION = {
    "qwen2.5-vl": (
        "qwen2_5_vl",
        _TEXT | {"rope_parameters": MROPE | {"mrope_section": [16, 24, 24]}},
        _TOWER | {"hidden_size": 160, "fullatt_block_indexes": [1]},  # heads of 80
    ),
    "qwen3-vl": (
        "qwen3_vl",
        _TEXT
        | {"rope_parameters": MROPE | {"mrope_section": [24, 20, 20], "mrope_interleaved": True}},
        _QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3.5-vl": ("qwen3_5", QWEN3_5, _QWEN3_5_TOWER),
    "qwen3.5-moe-vl": ("qwen3_5_moe", QWEN3_5 | SHARED_EXPERTS, _QWEN3_5_TOWER),
}


def save_vision_model(name, folder, **text_changes):
    model_type, text, tower = copy.deepcopy(VISION[name])
    text = COMMON | text | {"bos_token_id": 0, "eos_token_id": 0} | text_changes
    tower["out_hidden_size"] = text["hidden_size"]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower, **_TOKEN_IDS
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    unsettle(model).bfloat16().save_pretrained(folder)
    _processor(model_type, config.vision_config.patch_size).save_pretrained(folder)


def _processor(model_type, patch):
    tokenizer = letter_tokenizer()
    sizes = {"patch_size": patch, "size": {"shortest_edge": 64 * 64, "longest_edge": 400 * 400}}
    if model_type == "qwen2_5_vl":
        whole, video = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    else:
        whole, video = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    return whole(transformers.Qwen2VLImageProcessor(**sizes), tokenizer, video(**sizes))


def picture(width, height, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def prompt(*parts, seed):
    """Each part is a picture, or a number of random letters."""
    texts = (
        "".join(random.Random(seed + place).choices(string.ascii_letters, k=part))
        if isinstance(part, int)
        else IMAGE
        for place, part in enumerate(parts)
    )
    images = [part for part in parts if not isinstance(part, int)]
    return {"prompt": "".join(texts)} | ({"multi_modal_data": {"image": images}} if images else {})


@cache
def _reference(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoProcessor.from_pretrained(folder)


@torch.inference_mode()
def reference_logprobs(folder, request, answer, model=None):
    """`model` takes the place of the folder's own."""
    own, processor = _reference(str(folder))
    model = model or own
    images = request.get("multi_modal_data", {}).get("image")
    inputs = processor(text=[request["prompt"]], images=images, return_tensors="pt")
    assert inputs.pop("input_ids")[0].tolist() == answer.prompt
    pictures = {name: inputs[name] for name in ("pixel_values", "image_grid_thw") if images}
    tokens = torch.tensor([answer.prompt + answer.tokens[:-1]])
    is_image = (tokens == _TOKEN_IDS["image_token_id"]).int()
    logits = model(input_ids=tokens, mm_token_type_ids=is_image, use_cache=False, **pictures).logits
    return logits[0, -len(answer.tokens) :].log_softmax(-1)


@torch.inference_mode()
def with_embeddings(folder, request):
    """The same Qwen2.5-VL request from a client that has run the encoder itself."""
    model, processor = _reference(str(folder))
    inputs = processor.image_processor(request["multi_modal_data"]["image"], return_tensors="pt")
    rows = torch.cat(model.model.get_image_features(**inputs).pooler_output)
    image = {"image_embeds": rows, "image_grid_thw": inputs["image_grid_thw"]}
    return request | {"multi_modal_data": {"image": image}}
