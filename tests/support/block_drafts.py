"""Tiny DFlash and DSpark drafts, and each in transformers' layers with no cache."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from tests.support.models import VOCABULARY, tiny_config, unsettle

METHODS = "dflash", "dspark"
_READ_LAYERS, _MASK, _RANK = [0, 1], 7, 32
_SMALL_VOCABULARY = {"draft_vocab_size": VOCABULARY // 2}
# What the drafts of some targets have beyond the first published ones. A window's layer is causal.
_VARIANTS = {
    ("dflash", "qwen3.5"): _SMALL_VOCABULARY
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 40,
    },
    ("dspark", "llama"): _SMALL_VOCABULARY | {"sample_from_anchor": False, "dspark_draft_topk": 8},
}


def save(method, name, target, folder):
    """Write a draft for the target of this name and config."""
    sizes = {"hidden_size": target.hidden_size, "head_dim": 64, "num_key_value_heads": 4}
    config = tiny_config("qwen3", **sizes, dtype="bfloat16", **_VARIANTS.get((method, name), {}))
    own = {"target_layer_ids": _READ_LAYERS, "mask_token_id": _MASK}
    if method == "dflash":
        config.update({"architectures": ["DFlashDraftModel"], "dflash_config": own})
    else:
        heads = {"markov_rank": _RANK, "enable_confidence_head": True}
        config.update({"architectures": ["Qwen3DSparkModel"]} | own | heads)
    config.save_pretrained(folder)
    torch.manual_seed(1)
    head = _Head(config)
    for tensor in head.parameters():
        if tensor.dim() == 2:
            tensor.data.normal_(std=0.08)
    if method == "dspark":  # so that the bias weighs as much as the logits
        head.markov_head.markov_w1.weight.data.normal_(std=2)
    tensors = unsettle(head).bfloat16().state_dict()
    if head.lm_head:
        tensors["d2t"] = torch.arange(config.draft_vocab_size)  # so it has every second token
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load(folder):
    head = _Head(AutoConfig.from_pretrained(folder)).eval()
    tensors = load_file(folder / "model.safetensors")
    head.load_state_dict({name: x for name, x in tensors.items() if name != "d2t"})
    return head


class _Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        body = AutoModel.from_config(type(config)(**config.to_dict()), dtype=torch.float32)
        self.config, size = config, config.hidden_size
        self.layers, self.norm, self.rotary = body.layers, body.norm, body.rotary_emb
        self.hidden_norm = type(body.norm)(size, config.rms_norm_eps)
        self.fc = nn.Linear(len(_READ_LAYERS) * size, size, bias=False)
        tokens = getattr(config, "draft_vocab_size", VOCABULARY)
        self.lm_head = nn.Linear(size, tokens, bias=False) if tokens < VOCABULARY else None
        self.is_dspark = hasattr(config, "markov_rank")
        if self.is_dspark:
            first, second = nn.Embedding(VOCABULARY, _RANK), nn.Linear(_RANK, tokens, bias=False)
            self.markov_head = nn.ModuleDict({"markov_w1": first, "markov_w2": second})
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(size, 1)})

    def forward(self, target, text, proposals):
        """Return [proposals, drafts, vocabulary], as `reference_draft_logits` does."""
        outputs = target.model(torch.tensor([text]), output_hidden_states=True, use_cache=False)
        read = torch.cat([outputs.hidden_states[layer + 1] for layer in _READ_LAYERS], -1)
        context = self.hidden_norm(self.fc(read))
        return torch.stack(
            [
                self._logits(target, context[:, : length - 1], [text[length - 1], *drafts[:-1]])
                for length, drafts in proposals
            ]
        )

    def _logits(self, target, context, before):
        masks = len(before) - getattr(self.config, "sample_from_anchor", self.is_dspark)
        x = target.get_input_embeddings()(torch.tensor([before[:1] + [_MASK] * masks]))
        for layer in self.layers:
            x = x + self._attend(layer.self_attn, context, layer.input_layernorm(x))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = (self.lm_head or target.lm_head)(self.norm(x[0, -len(before) :]))
        if count := getattr(self.config, "dspark_draft_topk", None):
            logits = torch.full_like(logits, -torch.inf).scatter(1, *logits.topk(count)[::-1])
        if self.is_dspark:
            logits += self.markov_head.markov_w2(self.markov_head.markov_w1(torch.tensor(before)))
        whole = torch.full((len(before), VOCABULARY), -torch.inf)
        whole[:, :: VOCABULARY // logits.shape[1]] = logits
        return whole

    def _attend(self, layer, context, block):
        both = torch.cat((context, block), 1)
        query, key, value = (
            norm(project(both).unflatten(2, (-1, layer.head_dim))).transpose(1, 2)
            for project, norm in (
                (layer.q_proj, layer.q_norm),
                (layer.k_proj, layer.k_norm),
                (layer.v_proj, nn.Identity()),
            )
        )
        positions, rows = torch.arange(both.shape[1]), slice(context.shape[1], None)
        query, key = apply_rotary_pos_emb(query, key, *self.rotary(both, positions[None]))
        distance = positions[rows, None] - positions
        mask = (distance >= 0) & (distance < layer.sliding_window) if layer.sliding_window else None
        mixed = functional.scaled_dot_product_attention(query[:, :, rows], key, value, mask)
        return layer.o_proj(mixed.transpose(1, 2).flatten(2))
