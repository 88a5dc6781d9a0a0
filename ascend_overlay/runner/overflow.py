"""Marks, in a float16 model's output, the tokens for which it overflowed.

A mark is the hidden state itself, filled with 65504. So it reaches the next pipeline stage, the
sampler and the pooler within the copies that are made anyway.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from vllm.config import ModelConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.sequence import IntermediateTensors

from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops.row_max_abs import ROW_MAX_ABS
from ascend_overlay.devices.overflow import FLOAT16_MAX, OverflowCheck, checking, current_check
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.math_utils import cdiv

Output = TypeVar("Output", Tensor, IntermediateTensors)
_TAG = "given_to_overflow_check"


def is_marked(hidden_states: Tensor) -> Tensor:
    """Return [tokens, 1], true for each token that is marked as overflowed."""
    return hidden_states[:, :1] >= FLOAT16_MAX


def marked_requests(hidden_states: Tensor, query_start_loc: np.ndarray) -> np.ndarray:
    """Return, for each request, whether one of its tokens is marked. The states are the host's."""
    marked = is_marked(hidden_states).flatten().numpy()
    return np.logical_or.reduceat(marked, query_start_loc[:-1])


def mark_last_tokens(hidden_states: Tensor, last_tokens: Tensor) -> None:
    """Mark the last token of each request that has a marked token, as only that one is sampled."""
    so_far = is_marked(hidden_states).float().cumsum(0).index_select(0, last_tokens)
    has_mark = so_far > functional.pad(so_far[:-1], (0, 0, 1, 0))
    rows = hidden_states.index_select(0, last_tokens).masked_fill_(has_mark, FLOAT16_MAX)
    hidden_states.index_copy_(0, last_tokens, rows)


class OverflowDetector:
    """Checks what enters a model's residual stream, and the stream itself before each norm."""

    def __init__(self, model: nn.Module, config: ModelConfig, resolver: Resolver) -> None:
        self._device = resolver.device
        hidden = RowShape(torch.float16, config.get_hidden_size())
        self._row_max_abs = resolver.resolve(ROW_MAX_ABS, hidden)
        multimodal = config.multimodal_config
        self._ranks_divide_items = bool(multimodal and multimodal.mm_encoder_tp_mode == "data")
        self._model_writes_in_place: bool | None = None  # the first forward pass tells
        layers: list[Any] = list(model.modules())
        # A vision encoder has a residual stream of another width.
        widths = {layer.output_size for layer in layers if isinstance(layer, RowParallelLinear)}
        widths.add(config.get_hidden_size())
        for layer in layers:
            if isinstance(layer, LinearBase):
                watched = layer.output_size in widths and not isinstance(
                    layer, ColumnParallelLinear
                )
                hook = _check_linear
            else:
                width = getattr(getattr(layer, "weight", None), "shape", [0])[-1]
                watched = type(layer).__name__.endswith("Norm") and width in widths
                hook = _check_norm
            if watched:
                layer.register_forward_hook(hook)

    def forward(self, run: Callable[[], Output]) -> Output:
        """Run a forward pass, and mark its output."""
        writes = _WritesToTagged() if self._model_writes_in_place is None else None
        if writes:
            check: OverflowCheck = _TaggingCheck(self._row_max_abs, defer=False)
        else:
            check = OverflowCheck(self._row_max_abs, defer=not self._model_writes_in_place)
        with checking(check), writes or nullcontext():
            output = run()
        if writes:
            self._model_writes_in_place = writes.found
        tensors = [output] if isinstance(output, Tensor) else list(output.tensors.values())
        overflowed = self._on_any_rank(check, len(tensors[0]), _own_share(len(tensors[0])))
        for tensor in tensors:
            # A reward model's output comes from its head, which is on the host.
            tensor.masked_fill_(overflowed.to(tensor.device), FLOAT16_MAX)
        return output

    def encode(self, run: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Run a multimodal encoder, and mark all embeddings of each item that overflowed."""
        check = OverflowCheck(self._row_max_abs, defer=False)
        with checking(check):
            items = run()
        if not len(items):
            return items
        lengths = [len(item) for item in items]
        if self._ranks_divide_items:  # only vLLM knows whose rows this rank had
            by_item = [self._on_any_rank(check, 1)] * len(items)
        else:
            by_item = list(self._on_any_rank(check, sum(lengths)).split(lengths))
        for item, tokens in zip(items, by_item, strict=True):
            item.masked_fill_(tokens.any(), FLOAT16_MAX)
        return items

    def _on_any_rank(
        self, check: OverflowCheck, num_tokens: int, share: range | None = None
    ) -> Tensor:
        overflowed = check.overflowed(num_tokens, self._device.torch_device, share)
        group = get_tp_group()
        return overflowed if group.world_size == 1 else group.all_reduce(overflowed.half()) > 0


def _own_share(num_tokens: int) -> range | None:
    """Return the tokens that this worker keeps wherever a model splits them."""
    if (group := get_tp_group()).world_size == 1:
        return None
    size = cdiv(num_tokens, group.world_size)
    return range(group.rank_in_group * size, (group.rank_in_group + 1) * size)


def _check_linear(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
    output = output[0] if isinstance(output, tuple) else output
    # A reward model's head is on the host, where an overflow gives inf and so shows by itself.
    if (check := current_check()) and not output.is_cpu:
        for tensor in (*inputs[:1], output):
            check.add(tensor)


def _check_norm(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
    if check := current_check():
        # A norm that adds the residual returns the sum second.
        for tensor in (*inputs[:1], *(output[1:] if isinstance(output, tuple) else ())):
            check.add(tensor)


class _TaggingCheck(OverflowCheck):
    """Tags the memory of each tensor that a later pass might keep, whatever its size now."""

    def add(self, tensor: Tensor, *, defer: bool = True) -> None:
        super().add(tensor, defer=False)
        if defer and tensor.dtype == torch.float16:
            vars(tensor.untyped_storage())[_TAG] = True


class _WritesToTagged(TorchFunctionMode):
    """Notices a write to a tensor that was given to the check. DeepSeek scales its own in place."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and isinstance(args[0], Tensor):
            self.found |= _TAG in vars(args[0].untyped_storage())
        return func(*args, **kwargs or {})
