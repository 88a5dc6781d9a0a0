"""Checks the parallel sizes against the model's heads and layers, and the visible cards."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

from ascend_overlay.blockers import Blocker
from ascend_overlay.environment import VISIBLE_DEVICES

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig

TENSOR, PIPELINE = "--tensor-parallel-size", "--pipeline-parallel-size"
_MOST = 1024


class Heads(NamedTuple):
    query: int = 1
    kv: int = 1

    @classmethod
    def of(cls, model: "ModelConfig") -> Self:
        sizes = model.model_arch_config
        return cls(sizes.total_num_attention_heads or 0, sizes.total_num_kv_heads or 0)

    def can_share(self, size: int) -> bool:
        """Tell whether so many devices can share the heads. Several may hold the same KV head."""
        return self.query % size == 0 and (self.kv % size == 0 or size % self.kv == 0)


def uneven_heads(heads: Heads, size: int) -> Iterator[Blocker]:
    """Yield a blocker with the next smaller size, if this one does not divide the heads."""
    if size > 1 and not heads.can_share(size):
        smaller = max(filter(heads.can_share, range(1, min(size, _MOST))))
        why = (
            f"{TENSOR} {size} does not divide the model's {heads.query} attention heads and "
            f"{heads.kv} KV heads evenly."
        )
        yield Blocker(TENSOR, why, f"Use {TENSOR} {smaller}.", {TENSOR: str(smaller)})


def empty_stages(model: "ModelConfig", stages: int) -> Iterator[Blocker]:
    """Yield a blocker if a pipeline stage would have no layer."""
    if 0 < (layers := model.get_total_num_hidden_layers()) < stages:
        why = f"{PIPELINE} {stages} is more than the model's {layers} layers."
        yield Blocker(PIPELINE, why, f"Use {PIPELINE} {layers}.", {PIPELINE: str(layers)})


def missing_cards(parallel: "ParallelConfig") -> Iterator[Blocker]:
    """Yield a blocker if a worker would find no card. Ray makes its own lists."""
    listed, workers = os.environ.get(VISIBLE_DEVICES), parallel.local_world_size
    if listed and not parallel.use_ray and workers > len(listed.split(",")):
        why = f"The engine has {workers} workers on this host, and {VISIBLE_DEVICES} is {listed}."
        yield Blocker(VISIBLE_DEVICES, why, "List a card's number for each worker.")
