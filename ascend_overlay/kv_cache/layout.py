"""Says what a layer keeps for each block, and which layers keep it in the same tensors."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from ascend_overlay.devices.shapes import Page
from ascend_overlay.math_utils import cdiv


class State(NamedTuple):
    """Describes one block of a tensor that holds a recurrent layer's state, whatever the tokens."""

    shape: tuple[int, ...]
    dtype: torch.dtype


Layout = tuple[Page, ...] | tuple[State, ...]  # one entry for each of a layer's tensors


class SharedTensorGroup(NamedTuple):
    """Names the layers that use the same tensors, each of another KV cache group.

    vLLM gives a block id to one group at a time, so those layers never meet in a block.
    """

    layout: Layout  # of the first; any other has the same bytes
    layers: list[str]


def block_bytes(layout: Layout) -> int:
    return sum(map(_bytes, layout))


def _bytes(part: Page | State) -> int:
    return math.prod(part.shape) * part.dtype.itemsize if isinstance(part, State) else part.nbytes


def group_shared_tensors(
    groups: Sequence[Mapping[str, Layout]], can_view: bool = False
) -> list[SharedTensorGroup]:
    """Let layers of equal layout share tensors and, if `can_view`, those with equally large pages.

    An NZ tensor cannot be viewed as anything else.
    """
    tensor_groups: dict[tuple[Hashable, int], SharedTensorGroup] = {}
    for group in groups:
        seen: Counter[Hashable] = Counter()
        for name, layout in group.items():
            kind = tuple(
                (part.nbytes, part.dtype) if can_view and isinstance(part, Page) else part
                for part in layout
            )
            new = SharedTensorGroup(layout, [])
            tensor_groups.setdefault((kind, seen[kind]), new).layers.append(name)
            seen[kind] += 1
    return list(tensor_groups.values())


def count_state_groups(layers: int, state_bytes: int, page_bytes: int, blocks: int) -> int:
    """Return the number of groups of recurrent layers that leaves the least memory unused.

    Every block id has room for attention's pages and for one group's states, and uses one of the
    two. A request with `blocks` blocks of tokens idles that many groups' worth of states, and one
    set of pages for each group. The sizes are for all layers together.
    """

    def idle(groups: int) -> int:
        return blocks * cdiv(layers, groups) * state_bytes // layers + groups * page_bytes

    return min(range(1, layers + 1), key=idle)
