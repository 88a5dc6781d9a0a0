"""Tiny random-weight checkpoints, and transformers in float32 as the reference for any model."""

import copy
from functools import cache

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

from tests.support import deepseek_v4, gemma
from tests.support.families import FAMILIES
from tests.support.relatives import RELATIVES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 512
MARKS = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    # Large enough that attention is sharp, and a wrong cache changes the tokens.
    "initializer_range": 0.15,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
}
_MILD = {"initializer_range": 0.05}
TINY = {
    "llama": ("llama", {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"hidden_size": 256, "initializer_range": 0.1}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3-deep": ("qwen3", {"head_dim": 128, "num_hidden_layers": 5, "vocab_size": 9000} | _MILD),
    "llama-one-kv": ("llama", {"num_key_value_heads": 1}),
    "qwen3-one-kv": ("qwen3", {"head_dim": 128, "num_key_value_heads": 1}),
    # For quantizing, where sharp attention would magnify each activation that rounds the other way.
    "llama-mild": ("llama", _MILD | {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen2-mild": ("qwen2", _MILD | {"hidden_size": 256}),
    "qwen3-mild": ("qwen3", _MILD | {"head_dim": 128}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": _YARN}),
    "head-256": ("qwen3", {"head_dim": 256, "num_key_value_heads": 1}),
    "head-80": ("qwen3", {"head_dim": 80, "num_key_value_heads": 4, "intermediate_size": 200}),
    "long": (
        "qwen3",
        {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 131072},
    ),
    **FAMILIES,
    **gemma.TEXT,
    **RELATIVES,
    **deepseek_v4.TEXT,
}


def tiny_config(name, **changes):
    model_type, own = TINY[name]
    return AutoConfig.for_model(model_type, **copy.deepcopy(COMMON | own | changes))


def tiny_model(name):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(name))
    if name in deepseek_v4.TEXT:
        return deepseek_v4.fill(unsettle(model))
    return gemma.sharpen(unsettle(model)) if name in gemma.TEXT else unsettle(model)


def unsettle(model):
    """Norms start at one and biases at zero, and states fade at once, which would hide faults."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-6, -1)
        elif name.endswith("dt_bias"):
            tensor.uniform_(-2, 0)
        elif tensor.dim() == 1:
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def letter_tokenizer():
    """One token a byte, after Qwen's marks."""
    pieces = MARKS + sorted(ByteLevel.alphabet())
    pieces += (f"unused{number}" for number in range(len(pieces), VOCABULARY))
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=MARKS[1:])


@cache
def _reference(model):
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if getattr(reference.config, "attn_logit_softcapping", None):  # which its default ignores
        reference.set_attn_implementation("eager")
    return reference


@torch.inference_mode()
def reference_logits(model, tokens, last):
    """For each of the `last` tokens, the logits that it was drawn from."""
    return _reference(str(model))(torch.tensor([tokens[:-1]]), logits_to_keep=last).logits[0]


def reference_logprobs(model, tokens, last):
    return reference_logits(model, tokens, last).log_softmax(-1)


def random_prompts(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(16, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
