"""Keeps a pooling model's heads on the host, where they compute in float32."""

from torch import nn
from vllm.model_executor.layers.pooler import DispatchPooler

_POOLING_HEADS = ("pooler", "classifier", "score")  # vLLM's names for them


def move_poolers_to_host(model: nn.Module) -> None:
    for name, part in model.named_modules():
        if name.rpartition(".")[2] in _POOLING_HEADS:
            part.to("cpu")
        # A plain dict hides these from `to`. They hold sentence-transformers' Dense layers.
        if isinstance(part, DispatchPooler):
            for pooler in part.poolers_by_task.values():
                pooler.to("cpu")
