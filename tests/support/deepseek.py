"""Tiny DeepSeek checkpoints with the smallest sizes that `npu_mla_prolog_v3` takes."""

import torch
from transformers import AutoModelForCausalLM

from tests.support import exports
from tests.support.models import tiny_config, unsettle

_REAL_RANKS = {
    "hidden_size": 1024,
    "q_lora_rank": 1536,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "index_n_heads": 8,
    "initializer_range": 0.02,
}


def save_with_real_ranks(name, folder, int8=False):
    """Returns the checkpoint's folder. With `int8` it is a W8A8_DYNAMIC export."""
    torch.manual_seed(0)
    model = unsettle(AutoModelForCausalLM.from_config(tiny_config(name, **_REAL_RANKS)))
    model.bfloat16().save_pretrained(floats := folder / "floats")
    if not int8:
        return floats
    with exports.edited(floats, export := folder / "export") as found:
        exports.quantize_by_token(found)
    return export
