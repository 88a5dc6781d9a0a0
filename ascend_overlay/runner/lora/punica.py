"""Adds each token's adapter to a linear layer's output, with shapes that do not depend on which.

Every token is multiplied by the A of all slots. The ranks of the other slots are then zeroed, and
the rest is multiplied by the B of all slots. So the tokens' slots can be a graph's input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from ascend_overlay.devices.overflow import current_check

NO_SLOT = -1
Stacked = tuple[Tensor, ...]  # vLLM's: [slots, 1, rows, columns] for each part of a fused layer


class Matrices(NamedTuple):
    """Holds all slots of one layer, as the products read them."""

    a: Tensor  # [parts * slots * rank, inputs]
    b: tuple[Tensor, ...]  # [slots * rank, outputs] for each part

    @classmethod
    def copied_from(cls, a_stacked: Stacked, b_stacked: Stacked) -> "Matrices":
        b = (x.transpose(2, 3).flatten(0, 2).contiguous() for x in b_stacked)
        return cls(torch.cat(a_stacked).flatten(0, 2), tuple(b))

    def stacked(self, num_slots: int) -> tuple[Stacked, Stacked]:
        """Return views in vLLM's shapes, through which its layers fill a slot."""
        a = self.a.unflatten(0, (len(self.b), num_slots, 1, -1)).unbind()
        return a, tuple(x.unflatten(0, (num_slots, 1, -1)).transpose(2, 3) for x in self.b)


class MaskedPunicaWrapper(PunicaWrapperCPU):
    """Keeps vLLM's indices on the host, whatever the device of the layers."""

    def __init__(
        self, max_num_batched_tokens: int, max_batches: int, device: object, **_: object
    ) -> None:
        super().__init__(max_num_batched_tokens, max_batches, "cpu")

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        self.select(self.token_lora_indices)

    def select(self, slots: Tensor) -> None:
        """Give each token of the next products its slot, or NO_SLOT."""
        self._slots = slots
        self._is_other: Tensor | None = None  # [tokens, 1, slots, 1], which all layers share

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Stacked,
        lora_b_stacked: Stacked,
        scale: float,
        output_slices: Sequence[int],
        *,
        matrices: Matrices | None = None,
        **_: object,
    ) -> None:
        """Add to `y` in place. `matrices` are those of which the stacked tensors are views."""
        a, b = matrices or Matrices.copied_from(lora_a_stacked, lora_b_stacked)
        num_slots, _one, rank, _inputs = map(int, lora_a_stacked[0].shape)
        if self._is_other is None:
            numbers = torch.arange(num_slots, dtype=self._slots.dtype, device=x.device)
            self._is_other = (self._slots[:, None] != numbers)[:, None, :, None]
        ranks = functional.linear(x, a)
        # Not a product with the mask, as another request's adapter may have given inf.
        ranks.view(-1, len(b), num_slots, rank).masked_fill_(self._is_other, 0)
        if check := current_check():
            check.add(ranks)
        if len(b) == 1:
            y.addmm_(ranks, b[0], alpha=scale)
            return
        parts = zip(y.split(list(output_slices), 1), ranks.chunk(len(b), 1), b, strict=True)
        for output, own_ranks, matrix in parts:
            output.addmm_(own_ranks, matrix, alpha=scale)
