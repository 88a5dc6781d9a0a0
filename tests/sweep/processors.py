"""Builds the tokenizers and processors of multimodal and pooling fixtures."""

import json
from typing import NamedTuple

import tokenizers
import transformers

from tests.sweep.sizes import ROLES, VOCABULARY

FIRST_PLAIN_TOKEN = 32

_QWEN = "<|image_pad|> <|video_pad|> <|vision_start|> <|vision_end|>"
_QWEN_AUDIO = "<|audio_pad|> <|audio_start|> <|audio_end|>"
_PIXELS = {"size": {"shortest_edge": 56 * 56, "longest_edge": 200 * 200}}
_CLIP = {"size": {"shortest_edge": 56}, "crop_size": 56}
_SQUARE = {"size": {"height": 56, "width": 56}}
_GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56]]}
_LLAVA = {
    "patch_size": 14,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}


class Medium(NamedTuple):
    """How one model type takes a picture or a sound."""

    special_tokens: str  # in the order of `ROLES`
    placeholder: list  # the ids that stand for one item in a prompt
    processor: str
    parts: dict  # the processor's, each with its arguments
    arguments: dict

    @property
    def modality(self):
        return "audio" if 7 in self.placeholder else "image"


_MEDIA = {
    "qwen2_vl": (
        _QWEN,
        [5, 3, 6],
        "Qwen2VLProcessor",
        {"Qwen2VLImageProcessor": _PIXELS, "Qwen2VLVideoProcessor": _PIXELS},
        {},
    ),
    "qwen2_5_vl": (
        _QWEN,
        [5, 3, 6],
        "Qwen2_5_VLProcessor",
        {"Qwen2VLImageProcessor": _PIXELS, "Qwen2VLVideoProcessor": _PIXELS},
        {},
    ),
    **dict.fromkeys(
        ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
        (
            _QWEN,
            [5, 3, 6],
            "Qwen3VLProcessor",
            {
                "Qwen2VLImageProcessor": _PIXELS | {"patch_size": 16},
                "Qwen3VLVideoProcessor": _PIXELS,
            },
            {},
        ),
    ),
    "kimi_k25": (
        "<|media_pad|> <|video_pad|> <|media_begin|> <|media_end|>",
        [5, 3, 6],
        "Kimi_K25Processor",
        {"Kimi_K25ImageProcessor": {}, "Kimi_K25VideoProcessor": {}},
        {},
    ),
    **dict.fromkeys(
        ["glm4v", "glm4v_moe"],
        (
            "<|image|> <|video|> <|begin_of_image|> <|end_of_image|> "
            "<|begin_of_video|> <|end_of_video|>",
            [5, 3, 6],
            "Glm4vProcessor",
            {"Glm4vImageProcessor": _PIXELS, "Glm4vVideoProcessor": _PIXELS},
            {},
        ),
    ),
    "paddleocr_vl": (
        "<|IMAGE_PLACEHOLDER|> <|video_pad|> <|IMAGE_START|> <|IMAGE_END|>",
        [5, 3, 6],
        "PaddleOCRVLProcessor",
        {"PaddleOCRVLImageProcessor": _PIXELS},
        {},
    ),
    "llava": ("<image>", [3], "LlavaProcessor", {"CLIPImageProcessor": _CLIP}, _LLAVA),
    "llava_next": (
        "<image>",
        [3],
        "LlavaNextProcessor",
        {"LlavaNextImageProcessor": _CLIP | _GRIDS},
        _LLAVA,
    ),
    "llava_onevision": (
        "<image> <video>",
        [3],
        "LlavaOnevisionProcessor",
        {"LlavaOnevisionImageProcessor": _SQUARE | _GRIDS, "LlavaOnevisionVideoProcessor": _SQUARE},
        {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    ),
    "mistral3": (
        "[IMG] [VIDEO] [IMG_BREAK] [IMG_END]",
        [3],
        "PixtralProcessor",
        {"PixtralImageProcessor": {"size": {"longest_edge": 112}, "patch_size": 14}},
        {"patch_size": 14, "spatial_merge_size": 2},
    ),
    "internvl": (
        "<IMG_CONTEXT> <video> <img> </img>",
        [3],
        "InternVLProcessor",
        {"GotOcr2ImageProcessor": _SQUARE | {"max_patches": 2}, "InternVLVideoProcessor": _SQUARE},
        {"image_seq_length": 4},
    ),
    "gemma3": (
        "<image_soft_token> <video> <start_of_image> <end_of_image>",
        [5],
        "Gemma3Processor",
        {"Gemma3ImageProcessor": _SQUARE},
        {"image_seq_length": 16},
    ),
    **{
        model_type: (
            "<|image|> <|video|> <|image> <image|> <|audio|> <|audio> <audio|>",
            [3],
            f"{name}Processor",
            {
                f"{name}ImageProcessor": {"max_soft_tokens": 70},
                f"{name}VideoProcessor": {},
                f"{name}AudioFeatureExtractor": {},
            },
            {},
        )
        for model_type, name in [("gemma4", "Gemma4"), ("gemma4_unified", "Gemma4Unified")]
    },
    "qwen2_audio": (
        f"{_QWEN} <|AUDIO|> <|audio_bos|> <|audio_eos|>",
        [8, 7, 9],
        "Qwen2AudioProcessor",
        {"WhisperFeatureExtractor": {"feature_size": 128}},
        {},
    ),
    "qwen3_asr": (
        f"{_QWEN} {_QWEN_AUDIO}",
        [8, 7, 9],
        "Qwen3ASRProcessor",
        {"Qwen3ASRFeatureExtractor": {}},
        {},
    ),
    "whisper": ("", [7], "WhisperProcessor", {"WhisperFeatureExtractor": {}}, {}),
}
# Other multimodal models are compared on text alone.
MEDIA = {model_type: Medium(*fields) for model_type, fields in _MEDIA.items()}
# vLLM reads Kimi's own format, which transformers does not write.
_KIMI = {
    "patch_size": 14,
    "merge_kernel_size": 2,
    "temporal_merge_kernel_size": 4,
    "in_patch_limit": 256,
    "in_patch_limit_each_frame": 64,
    "in_patch_limit_video": None,
    "patch_limit_on_one_side": 512,
    "fixed_output_tokens": None,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_ARGUMENT = {
    "Image": "image_processor",
    "Video": "video_processor",
    "Extractor": "feature_extractor",
}


def save_processor(model_type, folder):
    """Save a tokenizer, and return the model's processor if it is in `MEDIA`."""
    medium = MEDIA.get(model_type)
    tokenizer = _byte_tokenizer(medium.special_tokens if medium else _QWEN)
    tokenizer.save_pretrained(folder)
    if medium is None:
        return None
    parts = {
        next(_ARGUMENT[x] for x in _ARGUMENT if x in part): getattr(transformers, part)(**own)
        for part, own in medium.parts.items()
    }
    processor = getattr(transformers, medium.processor)(
        tokenizer=tokenizer, **parts, **medium.arguments
    )
    if model_type == "kimi_k25":
        (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": _KIMI}))
        return processor
    processor.save_pretrained(folder)
    return type(processor).from_pretrained(folder)


def _byte_tokenizer(special_tokens):
    special = ["<pad>", "<s>", "</s>", *special_tokens.split()]
    breaks = ["\n" * n for n in range(1, 5)]  # Gemma 3 looks these up
    pieces = special + [f"unused{n}" for n in range(len(special), FIRST_PLAIN_TOKEN - len(breaks))]
    pieces += breaks + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"unused{n}" for n in range(len(pieces), VOCABULARY)]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(pieces)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    named = {f"{x}_token": special[n] for n in ROLES if n < len(special) for x in ROLES[n].split()}
    named |= {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named)
    tokenizer.add_tokens(breaks)
    return tokenizer
