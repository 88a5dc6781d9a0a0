"""Tiny embedding and reranking checkpoints, and transformers in float32 as their reference."""

import json
from functools import cache

import torch
from safetensors.torch import save_file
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


def add_dense_module(folder, inputs, outputs):
    """Makes it a sentence-transformers model that averages, projects and normalizes.

    Returns the projection.
    """
    dense = torch.nn.Linear(inputs, outputs).requires_grad_(False)
    settings = {
        "Transformer": {"max_seq_length": 128, "do_lower_case": False},
        "Pooling": {"word_embedding_dimension": inputs, "pooling_mode_mean_tokens": True},
        "Dense": {
            "in_features": inputs,
            "out_features": outputs,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
        "Normalize": {},
    }
    modules = []
    for number, (kind, config) in enumerate(settings.items()):
        path = f"{number}_{kind}" if number else ""
        modules.append(
            {"idx": number, "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
        (folder / path).mkdir(exist_ok=True)
        name = "config.json" if number else "sentence_bert_config.json"
        (folder / path / name).write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))
    save_file(dense.state_dict(prefix="linear."), folder / "2_Dense" / "model.safetensors")
    return lambda x: dense(x).tanh()


def _auto(scores):
    return AutoModelForSequenceClassification if scores else AutoModel


@cache
def reference(model, scores):
    return _auto(scores).from_pretrained(model, dtype=torch.float32).requires_grad_(False)
