"""Marks, in a float16 model's output, the tokens for which it overflowed.

A mark is the hidden state itself, filled with 65504. So it reaches the next pipeline stage, the
sampler and the pooler within the copies that are made anyway.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from vllm.config import ModelConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.sequence import IntermediateTensors

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.overflow import FLOAT16_MAX, OverflowCheck, checking, current_check

Output = TypeVar("Output", Tensor, IntermediateTensors)


def is_marked(hidden_states: Tensor) -> Tensor:
    """Return [tokens, 1], true for each token that is marked as overflowed."""
    return hidden_states[:, :1] >= FLOAT16_MAX


def mark_last_tokens(hidden_states: Tensor, last_tokens: Tensor) -> None:
    """Mark the last token of each request that has a marked token, as only that one is sampled."""
    so_far = is_marked(hidden_states).float().cumsum(0).index_select(0, last_tokens)
    has_mark = so_far > functional.pad(so_far[:-1], (0, 0, 1, 0))
    rows = hidden_states.index_select(0, last_tokens).masked_fill_(has_mark, FLOAT16_MAX)
    hidden_states.index_copy_(0, last_tokens, rows)


class OverflowDetector:
    """Checks what enters a model's residual stream, and the stream itself before each norm."""

    def __init__(self, model: nn.Module, config: ModelConfig, device: Device) -> None:
        self._device = device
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
        check = OverflowCheck(self._device.kernels.row_max_abs, not self._model_writes_in_place)
        writes = _InPlaceWrites(check) if self._model_writes_in_place is None else None
        with checking(check), writes or nullcontext():
            output = run()
        if writes:
            self._model_writes_in_place = writes.found
        tensors = [output] if isinstance(output, Tensor) else list(output.tensors.values())
        overflowed = self._on_any_rank(check, len(tensors[0]))
        for tensor in tensors:
            tensor.masked_fill_(overflowed, FLOAT16_MAX)
        return output

    def encode(self, run: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Run a multimodal encoder, and mark all embeddings of each item that overflowed."""
        check = OverflowCheck(self._device.kernels.row_max_abs, defer=False)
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

    def _on_any_rank(self, check: OverflowCheck, num_tokens: int) -> Tensor:
        overflowed, group = check.overflowed(num_tokens, self._device.torch_device), get_tp_group()
        return overflowed if group.world_size == 1 else group.all_reduce(overflowed.half()) > 0


def _check_linear(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
    if check := current_check():
        for tensor in (*inputs[:1], output[0] if isinstance(output, tuple) else output):
            check.add(tensor)


def _check_norm(layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
    if check := current_check():
        # A norm that adds the residual returns the sum second.
        for tensor in (*inputs[:1], *(output[1:] if isinstance(output, tuple) else ())):
            check.add(tensor)


class _InPlaceWrites(TorchFunctionMode):
    """Notices a write to a tensor that is yet to be checked. DeepSeek scales its own in place."""

    def __init__(self, check: OverflowCheck) -> None:
        super().__init__()
        self._check = check
        self.found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and isinstance(args[0], Tensor):
            address = args[0].data_ptr()
            self.found |= any(tensor.data_ptr() == address for tensor in self._check.pending)
        return func(*args, **kwargs or {})
