"""Lets the simulator run a model of any size in little memory, by not computing large tensors.

Every check and count of the simulator still runs. Only the host's own operators change: one with a
large tensor gives zeros that take no memory or, if its result is small, random numbers.
"""

import math
import mmap
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

LARGE = 2**19  # values
_SLIGHT = 2**11  # values in all, which take less time to compute than to look at
_NEED_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# Their results have either sign, so that a router spreads the tokens over its experts.
_SIGNED = ("mm", "index", "embedding")
_MAP_NORESERVE = 0x4000


class NoArithmetic(TorchDispatchMode):
    """Skips the host's operators on large tensors, in the thread that enters it."""

    def __init__(self) -> None:
        super().__init__()
        self._outlines: dict[object, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and torch's wrapper costs time in each call

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        kind = _kind_of(op)
        if kind == "view":
            return op._op(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        device = kwargs.get("device")
        devices = {x.device.type for x in tensors if not x.is_cpu} | {device and device.type}
        if "meta" in devices:
            return op(*args, **kwargs)
        if places := [i for i in _tensor_places(op) if isinstance(args[i], (int, float))]:
            args = list(args)
            for i in places:  # torch hands the 3 of `x % 3` to Python as a number
                args[i] = torch.tensor(
                    args[i], dtype=torch.result_type(tensors[0], args[i]), device="cpu"
                )
        if kind == "composite":
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if "npu" in devices:
            if kind == "plain" and tensors and sum(x.numel() for x in tensors) < _SLIGHT:
                return op._op_dk(_key_on_card(op), *args, **kwargs)
            with self:  # the simulator's kernel, whose work on the host comes back here
                return op._op_dk(_key_on_card(op), *args, **kwargs)
        if kind == "exact":
            return op(*args, **kwargs)
        # Tables of indices and bit masks are kept for longer, as their values steer the step.
        size = max((x.numel() // (8 if x.dtype is torch.int32 else 1) for x in tensors), default=0)
        if kind == "factory":
            size = math.prod(next(x for x in args if isinstance(x, list | tuple)))
        if size < LARGE:
            return op(*args, **kwargs)
        return self._skip(op, args, kwargs)

    def _skip(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        schema = op._schema
        if schema.name == "aten::index":  # the size of whose result follows a mask's values
            args = args[0], [index for each in args[1] for index in _as_indices(each)]
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        written = [given[a.name] for a in schema.arguments if a.alias_info]
        if not written:
            return _map(lambda x: _make_up(schema.name, x), self._outline(op, args, kwargs))
        if any(a.is_out for a in schema.arguments):
            outlines = _tensors([self._outline(op, args, kwargs)])
            for out, like in zip(written, outlines, strict=True):
                if out.shape != like.shape:
                    out.set_(_make_up(schema.name, like))
                elif like.numel() < LARGE:
                    out.copy_(_make_up(schema.name, like))
        return written[0] if len(written) == 1 else tuple(written)

    def _outline(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the results as tensors with no values."""
        key = op, _map(_geometry, args), _map(_geometry, tuple(kwargs.items()))
        if key not in self._outlines:
            options = {name: _map(_on_meta, x) for name, x in kwargs.items()}
            if any(argument.name == "device" for argument in op._schema.arguments):
                options["device"] = torch.device("meta")
            self._outlines[key] = op(*_map(_on_meta, args), **options)
        return self._outlines[key]


def untouched_zeros(nbytes: int, dtype: torch.dtype) -> Tensor:
    """Return zeros on the host, which take memory only where they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, nbytes, flags), dtype=dtype)


def _as_indices(index: Tensor | None) -> Sequence[Tensor | None]:
    is_mask = index is not None and index.dtype is torch.bool
    return index.nonzero(as_tuple=True) if index is not None and is_mask else [index]


def _make_up(name: str, like: Tensor) -> Tensor:
    if like.numel() >= LARGE:
        zeros = untouched_zeros(like.untyped_storage().nbytes(), like.dtype)
        return zeros.as_strided(like.shape, like.stride())
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    if not made.is_floating_point():
        return made.fill_(name == "aten::all")
    return made.uniform_(-1 if any(word in name for word in _SIGNED) else 0.5, 1)


@cache
def _kind_of(op: OpOverload) -> str:
    name = op._schema.name
    if op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        return "composite"
    if op.is_view or torch.Tag.inplace_view in op.tags or name.endswith(("_view", "pinned")):
        return "view"
    if op.namespace != "aten" or (_NEED_VALUES & set(op.tags) and name != "aten::index"):
        return "exact"
    return "factory" if any(a.name == "size" for a in op._schema.arguments) else "plain"


@cache
def _key_on_card(op: OpOverload) -> DispatchKey:
    keys = "PrivateUse1", "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"
    return next(filter(op.has_kernel_for_dispatch_key, (getattr(DispatchKey, k) for k in keys)))


@cache
def _tensor_places(op: OpOverload) -> list[int]:
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return []
    arguments = enumerate(op._schema.arguments)
    return [i for i, a in arguments if str(a.type) == "Tensor" and not a.kwarg_only]


def _tensors(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(value)
    return found


def _map(function: Callable[[Tensor], object], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(_map(function, element) for element in value)
    return function(value) if isinstance(value, Tensor) else value


def _geometry(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
