"""Tells vLLM's layers how a checkpoint has quantized each of them."""

import math
from functools import cached_property
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from ascend_overlay.logger import logger
from ascend_overlay.weights.description import (
    COMPRESSED,
    FILE_NAMES,
    FLOAT,
    METHOD,
    Description,
    read_description,
)
from ascend_overlay.weights.hub import folder_of, weights_folder
from ascend_overlay.weights.methods import describe, read_settings
from ascend_overlay.weights.names import IN_FLOATS, STACKED, normalize
from ascend_overlay.weights.tensor_files import TensorFiles, find_files


class ModelSlimConfig(QuantizationConfig):
    """Serves every format. ModelSlim's came first, and gave the method its name."""

    _settings: dict[str, Any] | None = None  # config.json's
    is_compressed = False  # as W8A8SC

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # vLLM would read the file itself, and stumble over a byte-order mark

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelSlimConfig":
        made = cls()
        made._settings = config
        return made

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self._source = model_name, revision
        if read_settings(self._settings or {}) is None:
            folder = folder_of(model_name, revision, [*FILE_NAMES, "config.json"])
            self.description = read_description(folder, self._settings)
            self.is_compressed = self.description.is_compressed

    @cached_property
    def description(self) -> Description:
        """The labels of a format that has no description file. A worker finds them in the files."""
        from vllm.config import get_current_vllm_config

        settings, config = read_settings(self._settings or {}), get_current_vllm_config()
        assert settings is not None
        folder = weights_folder(*self._source, config.load_config.download_dir)
        files = TensorFiles(find_files(folder))
        description = describe(settings, files, str(folder / "config.json"))
        if description.widened:  # before vLLM allocates them, which may run out of memory
            _log_widening(description, files, config.model_config.dtype)
        return description

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        if isinstance(layer, LinearBase):
            return self._for_linear(prefix)
        return self._for_experts(layer, prefix) if isinstance(layer, RoutedExperts) else None

    def _for_linear(self, prefix: str) -> QuantizeMethodBase:
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod

        from ascend_overlay.weights.linear import QuantizedLinear
        from ascend_overlay.weights.w8a8sc import CompressedLinear

        sources = self.description.sources(prefix)
        is_float = prefix.rpartition(".")[2] in IN_FLOATS
        if is_float or (label := self.description.shared_label(list(sources))) == FLOAT:
            return UnquantizedLinearMethod()
        if label == COMPRESSED:
            return CompressedLinear(prefix)
        return QuantizedLinear(self.description.format_of(label), sources)

    def _for_experts(self, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        from ascend_overlay.runner.layers.fused_moe import QuantizedExperts

        name, parts = normalize(prefix), [part for parts in STACKED.values() for part in parts]
        layers = (f"{name}.{n}.{part}" for n in range(layer.global_num_experts) for part in parts)
        if all(self.description.label_of(each) == FLOAT for each in layers):
            return None
        return QuantizedExperts(layer.moe_config, self.description)


def _log_widening(description: Description, files: TensorFiles, dtype: torch.dtype) -> None:
    widened = description.widened
    stored = sum(math.prod(files.header(name).shape) for name in widened)  # a byte each
    held = dtype.itemsize * sum(form.count(files, name) for name, form in widened.items())
    unit, size = ("GiB", 2**30) if stored >= 2**30 else ("MiB", 2**20)
    logger.info(
        "Widening the %s weights to %s, as no matmul here reads them. Over all workers they take "
        "%s, against %s in the checkpoint.",
        next(iter(widened.values())).name,
        str(dtype).removeprefix("torch."),
        *(f"{count / size:.2f} {unit}" for count in (held, stored)),
    )
