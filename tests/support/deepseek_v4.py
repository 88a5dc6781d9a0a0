"""A tiny DeepSeek-V4 with the real head sizes, window and ratios, and a layer of each kind."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 4096}
_SIZES = {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "index_n_heads": 16,  # with fewer, two rows often tie at a score of 0
    "index_topk": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 32,  # another name of the next
    "moe_intermediate_size": 32,
    "swiglu_limit": 0.5,  # which these weights reach
    "max_position_embeddings": 65536,
    "rope_parameters": _YARN,
    "initializer_range": 0.045,
}
TEXT = {"deepseek-v4": ("deepseek_v4", _SIZES)}


def fill(model):
    """Fills the tables that transformers leaves at zero, and lets a single compressed row show."""
    experts = model.config.n_routed_experts
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), experts).argsort()[:, : tensor.shape[1]])
        elif name.endswith(("position_bias", "sinks")):
            tensor.normal_(std=2)
        elif name.endswith("compressor.kv_norm.weight"):
            tensor *= 2
    return model


def publish(saved, folder):
    """Copy a saved model to DeepSeek's own names and config, with a tensor of an MTP layer."""
    spellings = {
        r"^model\.": "",
        r"^embed_tokens": "embed",
        r"^hc_head\.hc": "hc_head",
        r"attn\.norm": "attn.kv_norm",
    }
    tensors = load_file(saved / "model.safetensors") | {"mtp.0.enorm.weight": torch.ones(128)}
    for old, new in spellings.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((saved / "config.json").read_text())
    for name in "layer_types", "mlp_layer_types", "compress_rates", "rope_parameters":
        del config[name]
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "qk_rope_head_dim": 64}
    config["rope_scaling"] = {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 4096,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
