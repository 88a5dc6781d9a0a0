"""Gives a quantized model weights of the right shapes, from its description and with no files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.runner.modelslim import config as quant_config
from ascend_overlay.runner.modelslim.config import ModelSlimConfig
from ascend_overlay.runner.modelslim.loader import ModelSlimLoader
from ascend_overlay.weights.description import FLOAT, Description, read_description
from ascend_overlay.weights.formats.awq_gptq import AWQFormat, GPTQFormat
from ascend_overlay.weights.formats.compressed_tensors import CompressedFormat, CompressedSettings
from ascend_overlay.weights.formats.integers import Integers, cut_integers, even_groups
from ascend_overlay.weights.formats.modelslim import ModelSlimFormat
from ascend_overlay.weights.formats.settings import Settings
from ascend_overlay.weights.methods import read_settings
from ascend_overlay.weights.names import layer_number, normalize
from ascend_overlay.weights.quant_weight import Matrix, MatrixFormat, Shard, Source, float_matrix
from ascend_overlay.weights.tensor_files import TensorFiles

# The quantizers leave these in floats, whether or not their settings say so.
_USUALLY_FLOATS = ("gate", "router", "shared_expert_gate", "conv1d", "in_proj_a", "in_proj_b")
_USUAL_GROUP_SIZE = 256  # of ModelSlim's int4, whose older descriptions leave it out
# In the exports that the tests make with ModelSlim, bfloat16 holds only layer 0's input scales.
# The other layers' norms then cannot round to int8 themselves, and a step needs more memory.
_NOT_BFLOAT16 = 1 + 2**-10


def do_without_files() -> None:
    """Let this process describe and load quantized models with no look at their weights."""
    vars(quant_config)["read_description"] = _read_description
    ModelSlimConfig.description = described = cached_property(_guess_description)  # type: ignore[assignment,method-assign]
    described.__set_name__(ModelSlimConfig, "description")
    ModelSlimLoader.load_weights = _load  # type: ignore[method-assign,assignment]


def _load(loader: ModelSlimLoader, model: nn.Module, model_config: ModelConfig) -> None:
    from vllm.config import get_current_vllm_config

    from ascend_overlay.runner.modelslim import load

    DummyModelLoader(loader.load_config).load_weights(model, model_config)
    if model_config.quantization:
        description = get_current_vllm_config().quant_config.description
        if description.is_compressed:
            _load_compressed(model, Path(description.file).parent)
            return
        files = _NoFiles(description.labels)
        load.load_quantized_layers(model, files)
        load.load_kv_scales(model, files, model_config.get_total_num_kv_heads(), lambda _: True)
        load.fit_to_device(model)


def _load_compressed(model: nn.Module, folder: Path) -> None:
    """Load W8A8SC weights as large as they were before, as only their files tell their size."""
    from vllm.distributed import get_tp_group

    from ascend_overlay.runner.modelslim import load
    from ascend_overlay.weights import w8a8sc

    ranks = get_tp_group().world_size
    if any(folder.glob("model-rank-*.safetensors")):
        w8a8sc.files_by_rank(folder, ranks)
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    sizes = (x.uncompressed_size() for x in methods if isinstance(x, w8a8sc.CompressedLinear))
    load.load_quantized_layers(model, _NoFiles({}, dict(sizes)))
    logger.warning(
        "The W8A8SC weights are counted uncompressed, so a card has more room for the cache. The "
        "export must be the one for --tensor-parallel-size %d.",
        ranks,
    )


class _NoFiles(TensorFiles):
    """Has ones for each scale that a description lists, and zeros for compressed weights."""

    def __init__(self, labels: Mapping[str, str], streams: Mapping[str, int] | None = None) -> None:
        super().__init__([])
        self._labels, self._streams = labels, streams or {}

    def __contains__(self, name: str) -> bool:
        return name in self._labels and not name.endswith(".bias")

    def as_written(self, name: str) -> str:
        return name

    def take(self, name: str, *shapes: Sequence[int], dtypes: Sequence[torch.dtype] = ()) -> Tensor:
        if name in self._streams:
            return torch.zeros(self._streams[name], dtype=torch.int8, device="cpu")
        dtype = torch.float32 if not dtypes or torch.float32 in dtypes else dtypes[0]
        return torch.ones(tuple(shapes[0]), dtype=dtype, device="cpu")

    def refuse(self, name: str, fault: str, advice: str = "") -> NoReturn:
        raise OverlayError(f"{name} {fault}.")


@dataclass(frozen=True)
class _Outline(MatrixFormat):
    """Makes up the matrices of a format, and cuts them as its reader does."""

    bits: int  # or 0, for floats
    group_size: int = 0
    rounds_inputs: bool = False
    is_static: bool = False
    is_symmetric: bool = True
    input_scale: float = 1.0  # of a static layer

    @classmethod
    def of(cls, form: MatrixFormat) -> "_Outline":
        match form:
            case AWQFormat():
                return cls(4, form.group_size, is_symmetric=False)
            case GPTQFormat():
                return cls(form.bits, form.group_size, is_symmetric=form.is_symmetric)
            case CompressedFormat(weights, inputs):
                is_static = inputs is not None and not inputs.dynamic
                size = weights.group_size or 0
                return cls(weights.num_bits, size, bool(inputs), is_static, weights.symmetric)
            case ModelSlimFormat(Scheme.INT4):
                return cls(4, form.group_size, rounds_inputs=True)
            case ModelSlimFormat(Scheme.WEIGHT_ONLY):
                return cls(8, form.group_size)
            case ModelSlimFormat(Scheme.STATIC | Scheme.DYNAMIC):
                is_static = form.scheme is Scheme.STATIC
                return cls(8, rounds_inputs=True, is_static=is_static, input_scale=_NOT_BFLOAT16)
            case ModelSlimFormat(Scheme.FLOAT):
                return cls(0)
        raise OverlayError(f"{type(form).__name__} cannot be planned. Use --flags-only.")

    def size(self, files: TensorFiles, layer: str) -> tuple[int, int]:
        raise OverlayError(f"Only the weights' files tell the size of {layer}.")

    def read(self, files: TensorFiles, source: Source, columns: Shard) -> Matrix:
        form = replace(self, input_scale=1.0) if layer_number(source.layer) == 0 else self
        return _make_up(form, tuple(source.segments), columns)


@cache
def _make_up(form: _Outline, segments: tuple[Shard, ...], columns: Shard) -> Matrix:
    source = Source("", segments)
    values = torch.zeros(source.rows, columns.total, dtype=torch.int8, device="cpu")
    if not form.bits:
        return float_matrix(source.cut(columns.cut(values, 1)))
    groups = even_groups(columns.total, form.group_size)
    scale = torch.full((source.rows, int(groups[-1]) + 1), 2**-9, dtype=torch.float32, device="cpu")
    whole = Integers(values, form.bits, scale, None if form.is_symmetric else scale * 0, groups)
    scheme, matrix = cut_integers(whole, source, columns, rounds_inputs=form.rounds_inputs)
    if not form.is_static:
        return scheme, matrix
    step = scale.new_full([1], form.input_scale)
    bias = torch.zeros_like(matrix.scale, dtype=torch.int32)
    return Scheme.STATIC, QuantWeight(matrix.weight, matrix.scale, step, step * 0, bias)


@dataclass(frozen=True)
class _Described(Description):
    def format_of(self, label: str) -> MatrixFormat:
        return _Outline.of(super().format_of(label))


def _read_description(*args: Any) -> Description:
    found = read_description(*args)
    formats = dict(found.formats)
    if any(name.endswith(".weight_scale_second") for name in found.labels):
        for label, form in formats.items():
            if form == ModelSlimFormat(Scheme.INT4):
                formats[label] = ModelSlimFormat(Scheme.INT4, _USUAL_GROUP_SIZE)
    return replace(_Described(**vars(found)), formats=formats)


@dataclass(frozen=True)
class _Guessed(_Described):
    """Takes the decoder's matrices for quantized, but for those that config.json leaves out."""

    settings: Settings = field(kw_only=True)
    left_out: Sequence[str] = ()  # regular expressions

    def label_of(self, layer: str) -> str:
        is_float = layer_number(layer) is None or layer.rpartition(".")[2] in _USUALLY_FLOATS
        if is_float or not self.formats or any(re.search(x, layer) for x in self.left_out):
            return FLOAT  # as FP8 and MXFP4 become, which have no formats
        if not isinstance(self.settings, CompressedSettings):
            return next(iter(self.formats))
        try:
            group = self.settings.group_of(_NoFiles({}), layer)
        except OverlayError:  # no group targets it
            return FLOAT
        return group if group in self.formats else FLOAT

    def shared_label(self, layers: list[str]) -> str:
        return self.label_of(layers[0])


def _guess_description(config: ModelSlimConfig) -> Description:
    entries = config._settings or {}
    settings = read_settings(entries)
    assert settings is not None
    names = [x for key in ("ignore", "modules_to_not_convert") for x in entries.get(key) or ()]
    left_out = [
        x[3:] if x.startswith("re:") else rf"(^|\.){re.escape(normalize(x).strip('.'))}($|\.)"
        for x in names
    ]
    left_out += [x[2:] for x in entries.get("dynamic") or ()]  # GPTQ's, which start with "-:"
    return _Guessed("config.json", {}, settings.formats, settings=settings, left_out=left_out)
