"""Tiny targets with a draft of each method, and each draft in transformers with no cache."""

import copy
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import block_drafts, deepseek_v4_reference
from tests.support.models import VOCABULARY, tiny_config, unsettle
from tests.support.vision import VISION, save_vision_model

AUXILIARY_LAYERS = [1, 2, 3]
# For each target, a draft model with other heads.
_DRAFT_MODELS = {"qwen3": "llama", "llama": "qwen3", "llama-one-kv": "qwen3"}


def save_pair(method, name, folder):
    """Write a target and its draft. Returns the target's folder, and --speculative-config."""
    if method == "mtp":
        return save_with_mtp(name, folder), {"method": method}
    changes = {"num_hidden_layers": 4, "initializer_range": 0.08} if method == "eagle3" else {}
    if method in block_drafts.METHODS:
        changes = {"num_hidden_layers": 3, "initializer_range": 0.06}
    target = _random_model(name, seed=0, **changes)
    target.save_pretrained(folder)
    if method in block_drafts.METHODS:
        block_drafts.save(method, name, target.config, folder / "draft")
    elif method == "draft_model":
        _random_model(_DRAFT_MODELS[name], seed=1).save_pretrained(folder / "draft")
    else:
        _save_eagle(method, folder)
    return folder, {"method": method, "model": str(folder / "draft")}


def save_with_mtp(name, folder, **changes):
    """Write a checkpoint with an MTP layer. `draft/` has that as the one layer of a model."""
    is_qwen = name.startswith("qwen")
    count = "mtp_num_hidden_layers" if name.startswith("qwen3.5") else "num_nextn_predict_layers"
    if name in VISION:
        save_vision_model(name, folder, **{count: 1})
    else:
        _random_model(name, seed=0, **changes | {count: 1}).save_pretrained(folder)
    target = AutoConfig.from_pretrained(folder).get_text_config()
    own = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    name = name.removesuffix("-vl").removesuffix("-shared")  # it has an indexer of its own
    head = _random_model(name, seed=1, **changes | own | {"num_hidden_layers": 1})
    head.save_pretrained(folder / "draft")

    stored, layer = (load_file(x / "model.safetensors") for x in (folder, folder / "draft"))
    size = target.hidden_size
    # Small, so that attention decides much of a draft.
    merge, norms = 0.2 * size**-0.5 * torch.randn(size, 2 * size), 0.2 * torch.randn(2, size)
    if is_qwen:
        prefix, block = "mtp.", "mtp.layers.0."
        added = {"fc": merge, "pre_fc_norm_embedding": norms[0], "pre_fc_norm_hidden": norms[1]}
        added["norm"] = layer["model.norm.weight"]
    else:
        prefix = block = f"model.layers.{target.num_hidden_layers}."
        added = {"eh_proj": merge, "enorm": 1 + norms[0], "hnorm": 1 + norms[1]}
        added["shared_head.norm"] = layer["model.norm.weight"]
        added["shared_head.head"] = stored["lm_head.weight"]
        added["embed_tokens"] = stored["model.embed_tokens.weight"]
    stored |= {f"{prefix}{part}.weight": x.bfloat16() for part, x in added.items()}
    for tensor_name, tensor in layer.items():
        if (rest := tensor_name.removeprefix("model.layers.0.")) != tensor_name:
            stored[block + rest] = tensor
    copies = {tensor_name: tensor.clone() for tensor_name, tensor in stored.items()}
    (folder / "model.safetensors").unlink()  # which is still mapped
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    return folder


def _random_model(name, seed, **changes):
    torch.manual_seed(seed)
    return unsettle(AutoModelForCausalLM.from_config(tiny_config(name, **changes))).bfloat16()


def _save_eagle(method, folder):
    """As the published heads are: a Llama layer of other sizes, with no embedding of its own."""
    sizes = {"num_hidden_layers": 1, "head_dim": 64, "num_key_value_heads": 4}
    config = tiny_config("llama-one-kv", **sizes, initializer_range=0.08, dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    config.max_position_embeddings = 64  # vLLM raises it to the target's
    if method == "eagle3":
        config.architectures = ["LlamaForCausalLMEagle3"]
        config.draft_vocab_size = VOCABULARY // 2
        config.eagle_aux_hidden_state_layer_ids = AUXILIARY_LAYERS
    config.save_pretrained(folder / "draft")
    torch.manual_seed(1)
    head = _HEADS[method](config)
    for tensor in head.parameters():
        if tensor.dim() == 2:
            tensor.data.normal_(std=0.02 if tensor is head.fc.weight else 0.08)
    tensors = unsettle(head).bfloat16().state_dict()
    if method == "eagle3":
        tensors["d2t"] = torch.arange(config.draft_vocab_size)  # so it has every second token
    save_file(tensors, folder / "draft" / "model.safetensors", {"format": "pt"})


def _llama_parts(config):
    body = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32).model
    return body.layers[0], body.rotary_emb, body.norm


def _angles(rotary, states):
    return rotary(states, torch.arange(states.shape[1])[None])


class _Eagle(nn.Module):
    def __init__(self, config):
        super().__init__()
        layer, self.rotary, _ = _llama_parts(config)
        layer.input_layernorm = nn.Identity()
        self.layers = nn.ModuleList([layer])
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def read(self, outputs):
        return outputs[-1]

    def forward(self, target, embeddings, states):
        states = self.fc(torch.cat((embeddings, states), -1))
        states = self.layers[0](states, position_embeddings=_angles(self.rotary, states))
        return target.lm_head(states[0, -1]), states


class _Eagle3(nn.Module):
    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.midlayer, self.rotary, self.norm = _llama_parts(config)
        self.midlayer.hidden_norm = copy.deepcopy(self.norm)
        attention = self.midlayer.self_attn
        for part in "q_proj", "k_proj", "v_proj":
            rows = getattr(attention, part).out_features
            setattr(attention, part, nn.Linear(2 * size, rows, bias=False))
        self.fc = nn.Linear(len(AUXILIARY_LAYERS) * size, size, bias=False)
        self.lm_head = nn.Linear(size, config.draft_vocab_size, bias=False)

    def read(self, outputs):
        return self.fc(torch.cat([outputs[layer] for layer in AUXILIARY_LAYERS], -1))

    def forward(self, target, embeddings, states):
        layer = self.midlayer
        both = torch.cat((layer.input_layernorm(embeddings), layer.hidden_norm(states)), -1)
        states = states + layer.self_attn(both, _angles(self.rotary, states), None)[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        logits = torch.full((VOCABULARY,), -torch.inf)
        logits[::2] = self.lm_head(self.norm(states[0, -1]))
        return logits, states


class _Mtp:
    def __init__(self, folder):
        self._layer = _pretrained(folder / "draft").model
        stored = load_file(folder / "model.safetensors")
        self._is_qwen = "mtp.fc.weight" in stored
        parts = "eh_proj", "enorm", "hnorm"
        if self._is_qwen:
            parts = "mtp.fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        self._merge, *norms = (
            next(x.float() for name, x in stored.items() if name.endswith(f"{part}.weight"))
            for part in parts
        )
        self._norms = [norm + self._is_qwen for norm in norms]

    def read(self, outputs):
        return outputs[-1]

    def __call__(self, target, embeddings, states):
        if not self._is_qwen:  # as vLLM runs it
            embeddings[:, 0] = 0
        pairs = zip((embeddings, states), self._norms, strict=True)
        normed = [torch.rms_norm(x, w.shape, w, target.config.rms_norm_eps) for x, w in pairs]
        merged = torch.cat(normed, -1) @ self._merge.T
        states = self._layer(inputs_embeds=merged, use_cache=False).last_hidden_state
        return target.lm_head(states[0, -1]), states


_HEADS = {"eagle": _Eagle, "eagle3": _Eagle3}


@cache
def _pretrained(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@cache
def _head(method, folder):
    if method == "mtp":
        return _Mtp(folder)
    if method in block_drafts.METHODS:
        return block_drafts.load(folder / "draft")
    config = AutoConfig.from_pretrained(folder / "draft")
    head = _HEADS[method](config).eval()
    tensors = load_file(folder / "draft" / "model.safetensors")
    head.load_state_dict({name: x for name, x in tensors.items() if name != "d2t"})
    return head


@torch.inference_mode()
def reference_draft_logits(method, folder, text, proposals):
    """Return [proposals, drafts, vocabulary]: the logits behind each draft, given those before.

    Each proposal is a number of tokens of `text`, and the drafts that were made after those.
    """
    folder, found = Path(folder), []
    if method == "draft_model":
        model = _pretrained(folder / "draft")
        for length, drafts in proposals:
            tokens = torch.tensor([text[:length] + drafts[:-1]])
            found.append(model(tokens, logits_to_keep=len(drafts)).logits[0])
        return torch.stack(found)
    if AutoConfig.from_pretrained(folder).model_type == "deepseek_v4":
        return deepseek_v4_reference.draft_logits(folder, text, proposals)
    target, head = _pretrained(folder), _head(method, folder)
    if method in block_drafts.METHODS:
        return head(target, text, proposals)
    outputs = target.model(torch.tensor([text]), output_hidden_states=True, use_cache=False)
    whole = head.read([*outputs.hidden_states[:-1], outputs.last_hidden_state])
    for length, drafts in proposals:
        states = whole[:, : length - 1]
        for count in range(len(drafts)):
            embeddings = target.get_input_embeddings()(
                torch.tensor([text[1:length] + drafts[:count]])
            )
            logits, output = head(target, embeddings, states)
            found.append(logits)
            states = torch.cat((states, output[:, -1:]), 1)
    return torch.stack(found).unflatten(0, (len(proposals), -1))
