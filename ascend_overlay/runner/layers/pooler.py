"""Keeps a pooling model's heads on the host, where its hidden states are pooled."""

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.pooler import DispatchPooler

_HEADS = ("classifier", "score", "v_head")  # vLLM's names for them


def move_poolers_to_host(model: nn.Module) -> None:
    for name, part in model.named_modules():
        if (own_name := name.rpartition(".")[2]) == "pooler":
            part.to("cpu")
        elif own_name in _HEADS:
            _move_head(part)
        # A plain dict hides these from `to`. They hold sentence-transformers' Dense layers.
        if isinstance(part, DispatchPooler):
            for pooler in part.poolers_by_task.values():
                pooler.to("cpu")


def _move_head(head: nn.Module) -> None:
    """Also serve a reward model or a token classifier, which calls its head in its forward pass."""
    head.to("cpu")
    head.register_forward_pre_hook(lambda _, inputs: tree_map_only(Tensor, Tensor.cpu, inputs))
    for layer in head.modules():
        if isinstance(layer, RowParallelLinear) and layer.reduce_results and layer.tp_size > 1:
            layer.reduce_results = False  # the cards' collectives take no tensor of the host
            layer.register_forward_hook(_reduce_on_host)


def _reduce_on_host(layer: nn.Module, inputs: object, output: object) -> None:
    torch.distributed.all_reduce(tree_leaves(output)[0], group=get_tp_group().cpu_group)
