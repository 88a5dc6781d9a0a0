"""A tiny random-weight checkpoint of any architecture, with transformers as its reference."""

import copy
import json
import random
import re
import string

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import offline
from tests.sweep.catalog import CHANGES, VARIANTS, Variant
from tests.sweep.processors import FIRST_PLAIN_TOKEN, MEDIA, save_processor
from tests.sweep.sizes import VOCABULARY, merged, small_config

_MAX_PARAMETERS = 10**8
_TOWERS = "vision_config", "audio_config", "thinker_config", "num_mel_bins"
_NESTED_TOWER = {r"vision_tower\.(?!vision_model)": "vision_tower.vision_model."}
# By the tower's type, where transformers saves other names than published checkpoints have.
_RENAMED = {
    "clip_vision_model": _NESTED_TOWER,
    "siglip_vision_model": _NESTED_TOWER,
    "kimi_k25_vision": {
        r"language_model\.model\.blocks": "language_model.model.layers",
        r"^model\.": "",
        r"encoder\.patch_embed": "patch_embed",
        "position_embeddings": "weight",
    },
}
# Drawn as text, a placeholder would stand for a picture to transformers.
SAMPLING = {"allowed_token_ids": list(range(FIRST_PLAIN_TOKEN, VOCABULARY))}


class Fixture:
    """Saves the checkpoint in `folder`. `name` is a class of transformers, or one of `VARIANTS`."""

    def __init__(self, name, folder, edit=None):
        variant = VARIANTS.get(name, Variant(name))
        self.folder, self.architecture = folder, name.partition("+")[0]
        self.reference = _build(name, variant)
        if edit:
            edit(self.reference)
        config = self.reference.config
        self.reference.save_pretrained(folder)
        self.task = _task(self.architecture, self.reference)
        self.is_multimodal = any(getattr(config, part, None) is not None for part in _TOWERS)
        self.medium = MEDIA.get(config.model_type)
        self._has_tokenizer = self.is_multimodal or self.task != "generate"
        if self._has_tokenizer:
            self._processor = save_processor(config.model_type, folder)
        _publish(folder, variant.published)
        self._key = "vision_chunk" if config.model_type == "kimi_k25" else None
        if not config.is_encoder_decoder:  # a fixture that transformers cannot run shows now
            self._forward(text_request(3), [])

    def options(self):
        """Return what vLLM's `LLM` needs to serve it."""
        options = {"skip_tokenizer_init": not self._has_tokenizer}
        if self.task != "generate":
            options["runner"] = "pooling"
        if self.medium:
            none = {"image": 0, "video": 0, "audio": 0}
            options["limit_mm_per_prompt"] = none | {self._key or self.medium.modality: 1}
        elif self.is_multimodal:
            options["language_model_only"] = True
        return options

    def media_request(self, before, after, seed):
        """Return a prompt with one picture or sound, between these numbers of letters."""
        noise = np.random.default_rng(seed)
        if self.medium.modality == "audio":
            item = noise.uniform(-1, 1, 24000).astype(np.float32), 16000
        else:
            item = Image.fromarray(noise.integers(0, 256, (84, 112, 3), dtype=np.uint8))
        letters = "".join(random.Random(seed).choices(string.ascii_letters, k=before + after))
        tokens = self._processor.tokenizer.convert_ids_to_tokens(self.medium.placeholder)
        data = {self.medium.modality: item}
        if self._key:
            data = {self._key: [{"type": "image", "image": item, "uuid": None}]}
        prompt = letters[:before] + "".join(tokens) + letters[before:]
        return {"prompt": prompt, "multi_modal_data": data}

    def logprobs(self, request, answer):
        """Return transformers' logprobs for each token of an answer that was made with SAMPLING."""
        ids, output = self._forward(request, answer.tokens[:-1])
        assert ids == answer.prompt, "transformers and vLLM made different prompts"
        expected = output.logits[0, -len(answer.tokens) :].float().log_softmax(-1)
        expected[:, :FIRST_PLAIN_TOKEN] = -torch.inf
        return expected

    def pooled(self, request, pooling_type=None):
        """Return transformers' scores, or its hidden states pooled in that way."""
        output = self._forward(request, [])[1][0][0]
        if self.task == "embed":
            return {"CLS": output[0], "LAST": output[-1], "MEAN": output.mean(0)}[pooling_type]
        if self.architecture == "Qwen3VLForSequenceClassification":
            no, yes = self._processor.tokenizer.convert_tokens_to_ids(["n", "y"])
            return (output[-1, yes] - output[-1, no])[None]
        return output

    @torch.no_grad()
    def _forward(self, request, more_tokens):
        inputs = self._processed(request)
        prompt = inputs["input_ids"][0].tolist()
        inputs["input_ids"] = torch.tensor([prompt + more_tokens])
        inputs.pop("attention_mask", None)
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = nn.functional.pad(inputs[name], (0, len(more_tokens)))
        if self.reference.can_generate():
            inputs["use_cache"] = False
        return prompt, self.reference(**inputs)

    def _processed(self, request):
        if "prompt_token_ids" in request:
            return {"input_ids": torch.tensor([request["prompt_token_ids"]])}
        (item,) = request["multi_modal_data"].values()
        if self.medium.modality == "audio":
            media = {"audio": [item[0]], "sampling_rate": item[1]}
        else:
            media = {"images": [item[0]["image"] if self._key else item]}
        return dict(self._processor(text=[request["prompt"]], **media, return_tensors="pt"))


def text_request(length, seed=0):
    tokens = random.Random(length + seed).choices(range(FIRST_PLAIN_TOKEN, VOCABULARY), k=length)
    return {"prompt_token_ids": tokens}


def pool(requests, task):
    """Run beside the model, as those of `offline` do. Gives raw values, and cached tokens."""
    from vllm import PoolingParams

    params = PoolingParams(use_activation=False)
    outputs = offline.newest().encode(requests, params, pooling_task=task, use_tqdm=False)
    return [(output.outputs.data.tolist(), output.num_cached_tokens) for output in outputs]


def _task(architecture, model):
    if "ForSequenceClassification" in architecture:
        return "classify"
    if architecture.endswith(("ForTokenClassification", "ForRewardModel")):
        return "token_classify"
    return "generate" if model.can_generate() else "embed"


def _build(name, variant):
    kind = getattr(transformers, variant.built_as)
    config = small_config(kind.config_class, CHANGES, variant.changes)
    if "Classification" in variant.built_as and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0
    with torch.device("meta"):
        count = kind(copy.deepcopy(config)).num_parameters()
    assert count < _MAX_PARAMETERS, f"shrinking left {count} parameters"
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32)
    if name == "Qwen2ForRewardModel":  # whose code comes with its checkpoints
        width = config.hidden_size
        model.score = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
    if config.model_type == "paddleocr_vl":  # as in vLLM, and in transformers since its correction
        model.model.visual.vision_model.embeddings.interpolation_align_corners = False
    _unsettle(model.float())
    return model.eval()


def _unsettle(model):
    """Default weights are so small or so regular that they would hide faults."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek-V4's experts for each token id, which start as 0
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, : tensor.shape[1]])
        if not tensor.is_floating_point() or not tensor.dim():
            continue
        if name.endswith("A_log"):
            tensor.uniform_(-6, -1)
        elif name.endswith("dt_bias"):
            tensor.uniform_(-2, 0)
        elif tensor.dim() == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(0, 0.3 if "conv1d" in name else 0.06)
        tensor.copy_(tensor.bfloat16())  # as real ones are


def _publish(folder, changes):
    """Give the saved model the config and the names that published checkpoints have."""
    config = merged(json.loads((folder / "config.json").read_text()), changes)
    (folder / "config.json").write_text(json.dumps(config))
    tower = (config.get("vision_config") or {}).get("model_type")
    if tower not in (*_RENAMED, "qwen3_vl_moe_vision"):
        return
    file = folder / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    for old, new in _RENAMED.get(tower, {}).items():
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    if tower == "qwen3_vl_moe_vision":
        tensors |= {key: x.mT.contiguous() for key, x in tensors.items() if ".experts." in key}
    save_file(tensors, file)
