"""Reads the safetensors files of a quantized checkpoint, one tensor at a time."""

import json
from collections import ChainMap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from safetensors import SafetensorError, safe_open

from ascend_overlay.errors import OverlayError, nearest
from ascend_overlay.weights.names import normalizer_for

# ModelSlim's older checkpoints have "weight", and its newer ones "weights".
_STEMS = ("quant_model_weight", "model", "gptq_model")
_BYTES_AN_OPENING = 32 * 2**20  # the files are reopened after this much has been read
AGAIN = "Export or download the model again."
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Header(NamedTuple):
    """Holds what a file says of a tensor before its data."""

    dtype: str  # as safetensors names it, such as "I8"
    shape: list[int]


class _Entry(NamedTuple):
    file: Path
    name: str  # as written
    header: Header


class TensorFiles:
    """Looks tensors up by normalized name, and tracks in `left` those not yet loaded."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._entries: dict[str, _Entry] = {}
        headers = [_headers_in(file) for file in files]
        normalize = normalizer_for(ChainMap(*headers))
        for file, own in zip(files, headers, strict=True):
            for name, header in own.items():
                entry = _Entry(file, name, header)
                if (first := self._entries.setdefault(normalize(name), entry)) is not entry:
                    raise OverlayError(
                        f"{name} is in both {first.file} and {file}. Remove the file that is left "
                        "from another export."
                    )
        self._opened: dict[Path, safe_open] = {}
        self._bytes_read = 0
        self.left = dict.fromkeys(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def as_written(self, name: str) -> str:
        """Return a tensor's name as its file spells it."""
        return self._entries[name].name

    def header(self, name: str) -> Header:
        if name not in self._entries:
            self.refuse_missing([name])
        return self._entries[name].header

    def matrix_shape(self, name: str) -> tuple[int, int]:
        """Return the shape of a tensor that must have two dimensions."""
        if len(shape := self.header(name).shape) != 2:
            self.refuse(name, f"has shape {shape}, and must be a matrix")
        return shape[0], shape[1]

    def layers_with(self, *leaves: str) -> list[str]:
        """Return the layers that have a tensor whose written name ends in one of `leaves`."""
        found = (x for x, entry in self._entries.items() if entry.name.rpartition(".")[2] in leaves)
        return list(dict.fromkeys(name.rpartition(".")[0] for name in found))

    def alias(self, layer: str, original: str) -> None:
        """Let a layer that the files lack have the matrix of another, but not its cache scales."""
        names = [x for x in self._entries if x.startswith(f"{original}.") and "kv_cache" not in x]
        for name in names:
            self._entries.setdefault(layer + name.removeprefix(original), self._entries[name])

    def discard(self, names: Iterable[str]) -> None:
        """Mark tensors as not needed. Unknown names are ignored."""
        for name in list(names):
            self.left.pop(name, None)

    def read(self, name: str) -> torch.Tensor:
        """Return a tensor, without marking it as loaded."""
        if name not in self._entries:
            self.refuse_missing([name])
        entry = self._entries[name]
        # Opening a file parses its whole header, but the pages read stay resident until it closes.
        if self._bytes_read > _BYTES_AN_OPENING:
            self._opened = {}
            self._bytes_read = 0
        if entry.file not in self._opened:
            self._opened[entry.file] = safe_open(entry.file, framework="pt")
        tensor = self._opened[entry.file].get_tensor(entry.name)
        self._bytes_read += tensor.nbytes
        return tensor

    def take(
        self, name: str, *shapes: Sequence[int], dtypes: Sequence[torch.dtype] = ()
    ) -> torch.Tensor:
        """Return a tensor, and mark it as loaded.

        It must have one of `shapes` and one of `dtypes`, where any are given.
        """
        tensor = self.read(name)
        self.left.pop(name, None)
        if shapes and list(tensor.shape) not in map(list, shapes):
            self.refuse(
                name, f"has shape {list(tensor.shape)}, and the model needs {list(shapes[0])}"
            )
        if dtypes and tensor.dtype not in dtypes:
            self.refuse(name, f"is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}")
        return tensor

    def take_finite(
        self, name: str, *shapes: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS
    ) -> torch.Tensor:
        """Take a tensor, such as scales, as float32. Refuse it if any value is not finite."""
        values = self.take(name, *shapes, dtypes=dtypes).float()
        if not values.isfinite().all():
            self.refuse(name, "holds values that are not finite")
        return values

    def refuse(self, name: str, fault: str, advice: str = AGAIN) -> NoReturn:
        """Raise a start-up error that names a tensor, its file and its fault."""
        entry = self._entries[name]
        raise OverlayError(f"{entry.file}: {entry.name} {fault}. {advice}")

    def refuse_missing(self, names: Sequence[str], advice: str = AGAIN) -> NoReturn:
        """Raise a start-up error for missing tensors, with the nearest name that exists."""
        where = self._files[0] if len(self._files) == 1 else self._files[0].parent
        hint = nearest(names[0], self._entries).replace("Did you mean", "It has").replace("?", ".")
        raise OverlayError(f"{where} lacks {' and '.join(names)}.{hint} {advice}")


def find_files(folder: Path) -> list[Path]:
    """Return the safetensors files of the quantized checkpoint in a folder.

    An index decides, if there is one, as the folder may also hold the float model.
    """
    for stem in _STEMS:
        if index := next(folder.glob(f"{stem}*.safetensors.index.json"), None):
            return _listed_in(index)
        if files := sorted(folder.glob(f"{stem}*.safetensors")):
            return files
    raise OverlayError(
        f"{folder} has no quant_model_weights*.safetensors or model*.safetensors. {AGAIN}"
    )


def _listed_in(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).name != name for name in names):
            raise ValueError("it must name files beside it")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise OverlayError(f"{index} cannot be read: {error!r}. {AGAIN}") from None
    return [index.with_name(name) for name in names]


def _headers_in(file: Path) -> dict[str, Header]:
    try:
        with safe_open(file, framework="pt") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            return {name: Header(x.get_dtype(), x.get_shape()) for name, x in slices.items()}
    except (OSError, SafetensorError) as error:
        raise OverlayError(
            f"{file} is missing, unreadable or cut short: {error}. {AGAIN} ModelSlim lets only "
            "their owner read its files."
        ) from None
