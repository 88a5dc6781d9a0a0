"""Runs an aten operator for the device: checks its arguments, then calls the CPU's kernel."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from ascend_overlay.simulator import formats, memory, shapes_only, timeline, traffic
from ascend_overlay.simulator.arithmetic import saturate
from ascend_overlay.simulator.aten.indexing import SELECTIONS
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.refusals import Refusal, require
from ascend_overlay.simulator.regions import Indices

# The device's own stream of random numbers: drawing from it leaves the host's alone.
GENERATOR = torch.Generator(memory.CPU)

# torch moves these operators' index tensors to the device for the caller.
_TAKE_HOST_INDICES = ("aten::index", "aten::_index_put_impl_")
# The host needs these results, or their sizes, before it can go on.
_WAIT_FOR_THE_RESULT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# These move or select values and compute none, so an inf or a NaN passes on any chip.
_MOVES_VALUES = re.compile(
    r"aten::_?(cat|fill|flip|gather|index|masked_(fill|scatter|select)|put|roll|scatter|sort|stack"
    r"|take|topk|tril|triu|where|zero)(_|_copy_?|_fill_?|_put_impl_|_select)?"
)
# These work in place, and do not read the values that they replace.
_OVERWRITES = re.compile(
    r"aten::(_index_put_impl|bernoulli|exponential|fill|index_copy|index_fill|normal|random|scatter"
    r"|uniform|zero)_"
)


@dataclass(slots=True)
class _Call:
    outputs: dict[int, torch.Tensor]  # by the id of a host alias, the tensor that it stands for
    accesses: list[traffic.Access]


class Operator:
    """Runs one aten operator on host aliases of its device tensors, by the chip's rules."""

    def __init__(self, op: OpOverload) -> None:
        arguments = op._schema.arguments
        self.op = op
        self.name = op._schema.name
        self.argument_names = [argument.name for argument in arguments]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self.unread = {a.name for a in arguments if a.is_out}
        self.unread |= {"self"} if _OVERWRITES.fullmatch(self.name) else set()
        self.selection = SELECTIONS.get(self.name)
        self.is_random = any(a.name == "generator" and a.kwarg_only for a in arguments)
        self.indexes = self.name in _TAKE_HOST_INDICES
        self.computes = not _MOVES_VALUES.fullmatch(self.name)
        takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
        self.tensor_only = [
            i for i, a in enumerate(arguments) if str(a.type) == "Tensor" and not takes_numbers
        ]
        self.waits = not self.indexes and not _WAIT_FOR_THE_RESULT.isdisjoint(op.tags)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Check the arguments, compute on the host, count the launch, and return device tensors."""
        if CARD.takes_shortcuts and not self.waits and shapes_only.is_on_activations(args, kwargs):
            launch = partial(self._run, args, kwargs)
            return shapes_only.answer(str(self.op), launch, args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _Call({}, [])
        names = self.argument_names
        lowered = [self._lower(names[i], value, call) for i, value in enumerate(args)]
        options = {name: self._lower(name, value, call) for name, value in kwargs.items()}
        if self.tensor_only:
            self._wrap_numbers(lowered)
        if self.is_random and options.get("generator") is None:
            options["generator"] = GENERATOR
        computed = self.compute(*lowered, **options)
        if self.computes:
            for values in computed if isinstance(computed, (list, tuple)) else [computed]:
                if isinstance(values, torch.Tensor):
                    saturate(values)
        result = _lift(computed, call)
        if self.selection:
            self._narrow_self(args[0], self.selection(*lowered) if args[0].dim() else (), call)
        if not (self.selection and "self" in self.written):
            for tensor in call.outputs.values() or traffic.device_tensors(result):
                call.accesses.append(traffic.access(tensor, True))
        traffic.launched(self.name, call.accesses, self.flops(lowered, computed))
        if self.waits:
            timeline.wait_for_stream()
        return result

    def flops(self, args: list[Any], result: Any) -> int | None:
        """Return the launch's arithmetic, or None if that is one operation for each value."""
        if self.name == "aten::convolution":
            return 2 * result.numel() * math.prod(args[1].shape[1:])
        return None if self.computes else 0

    def _narrow_self(self, tensor: torch.Tensor, indices: Indices, call: _Call) -> None:
        """Note the accesses to `self`, of which the operator touches only `indices`."""
        if "self" not in self.unread:
            call.accesses.append(traffic.access(tensor, False, indices))
        if "self" in self.written:
            call.accesses.append(traffic.access(tensor, True, indices))

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        """Call the CPU's kernel on host tensors."""
        return self.op._op(*args, **kwargs)

    def count_format(self, name: str, tensor: torch.Tensor) -> None:
        """Count the format conversion, if any, that the argument `name` would need."""
        formats.count_conversion(tensor)

    def _wrap_numbers(self, args: list[Any]) -> None:
        """Turn numbers back into tensors where the schema needs tensors.

        torch turns the 2 of `x % 2` into a tensor, yet hands it to Python as a number.
        """
        for i in self.tensor_only:
            if i < len(args) and isinstance(args[i], (int, float, complex)):
                partner = next(arg for arg in args if isinstance(arg, torch.Tensor))
                dtype = torch.result_type(partner, args[i])
                args[i] = torch.tensor(args[i], dtype=dtype, device=memory.CPU)

    def _lower(self, name: str, value: Any, call: _Call) -> Any:
        """Check an argument, and return its equivalent on the host."""
        if isinstance(value, torch.Tensor):
            if self.indexes and name == "indices":
                self._check_index(value)
            if value.is_cpu:
                return self._host_argument(name, value)
            return self._device_argument(name, value, call)
        if isinstance(value, list):
            return [self._lower(name, element, call) for element in value]
        return memory.CPU if isinstance(value, torch.device) else value

    def _check_index(self, index: torch.Tensor) -> None:
        is_mask = index.dtype in (torch.bool, torch.uint8)
        if is_mask and self.written and not CARD.chip.has_masked_index_put:
            # Users of vllm-ascend report this error, and that index_copy_ avoids it.
            raise Refusal("a write through a boolean mask fails with error 507018; use index_copy_")
        if index.is_cpu:
            TALLY.copied_to_device(index.nbytes)
            timeline.wait_before_upload()
        elif is_mask:
            timeline.wait_for_stream()

    def _host_argument(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_scalar = tensor.dim() == 0 and name not in self.written
        is_index = self.indexes and name == "indices"
        require(
            is_scalar or is_index,
            f"expected all tensors to be on the same device, but `{name}` is on the host",
        )
        return tensor

    def _device_argument(self, name: str, tensor: torch.Tensor, call: _Call) -> torch.Tensor:
        if tensor.dtype is torch.float64:
            raise Refusal(f"the NPU does not compute in float64, which `{name}` is; use float32")
        self.count_format(name, tensor)
        is_whole = not (self.selection and name == "self")
        if is_whole and name not in self.unread:
            call.accesses.append(traffic.access(tensor, False))
        if name not in self.written:
            return memory.host_alias(tensor)
        if tensor.untyped_storage().nbytes():
            alias = memory.host_alias(tensor)
        else:
            # An empty output is the kernel's to size, so it needs a storage that can grow.
            alias = torch.empty(tensor.shape, dtype=tensor.dtype, device=memory.CPU)
        call.outputs[id(alias)] = tensor
        return alias


class Fill(Operator):
    """Runs `fill_` and `zero_`, which need no format conversion to fill a whole NZ tensor."""

    def count_format(self, name: str, tensor: torch.Tensor) -> None:
        layout = memory.allocation_of(tensor).nz
        if layout and tensor.numel() != math.prod(layout.shape):
            formats.count_conversion(tensor)


def _lift(result: Any, call: _Call) -> Any:
    """Turn a CPU kernel's results into device tensors."""
    if isinstance(result, torch.Tensor):
        output = call.outputs.get(id(result))
        return memory.adopt(result) if output is None else _follow_resize(output, result)
    if isinstance(result, (list, tuple)):
        return type(result)([_lift(element, call) for element in result])
    return result


def _follow_resize(output: torch.Tensor, alias: torch.Tensor) -> torch.Tensor:
    """Give a device output the shape to which the CPU's kernel resized its host alias."""
    if output.shape != alias.shape:
        storage = output.untyped_storage()
        if not storage.nbytes():
            storage = memory.device_storage(alias.untyped_storage())
        memory.point_at(output, storage, alias)
    return output
