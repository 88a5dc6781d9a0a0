"""Tiny embedding and reranking checkpoints, and transformers in float32 as their reference."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.support.models import COMMON, VOCABULARY, letter_tokenizer, unsettle

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

_ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 514,
    "initializer_range": 0.1,
    "position_embedding_type": "absolute",
}
_DECODER = COMMON | {"head_dim": 128, "initializer_range": 0.1, "pad_token_id": 0}
_ONE_SCORE = {"num_labels": 1}
POOLING = {
    "bert-embed": ("bert", _ENCODER),
    "xlm-roberta-embed": ("xlm-roberta", _ENCODER),
    "qwen3-embed": ("qwen3", _DECODER),
    "bert-rerank": ("bert", _ENCODER | _ONE_SCORE),
    "xlm-roberta-rerank": ("xlm-roberta", _ENCODER | _ONE_SCORE),
    "qwen3-rerank": ("qwen3", _DECODER | _ONE_SCORE),
}


def save_pooling_model(name, folder, overflowing=None):
    """The token `overflowing` gets an embedding that float16 cannot hold."""
    model_type, sizes = POOLING[name]
    torch.manual_seed(0)
    model = _auto(name.endswith("rerank")).from_config(AutoConfig.for_model(model_type, **sizes))
    if overflowing:
        model.get_input_embeddings().weight.data[overflowing, 0] = 1e6
    unsettle(model).bfloat16().save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)  # vLLM's pooling needs one


def _auto(scores):
    return AutoModelForSequenceClassification if scores else AutoModel


@cache
def reference(model, scores):
    return _auto(scores).from_pretrained(model, dtype=torch.float32).requires_grad_(False)
