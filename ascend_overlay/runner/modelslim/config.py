"""Tells vLLM's layers how a ModelSlim checkpoint has quantized each of them."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from ascend_overlay.weights.description import (
    COMPRESSED,
    FILE_NAMES,
    FLOAT,
    METHOD,
    Description,
    read_description,
)
from ascend_overlay.weights.hub import folder_of
from ascend_overlay.weights.names import STACKED, normalize

# MLA folds the first into its queries, and the indexer fuses the others as floats.
_IN_FLOATS = ("kv_b_proj", "wk", "weights_proj", "wk_weights_proj")


class ModelSlimConfig(QuantizationConfig):
    description: Description
    _settings: dict[str, Any] | None = None  # config.json's, where older exports have their labels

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
        folder = folder_of(model_name, revision, [*FILE_NAMES, "config.json"])
        self.description = read_description(folder, self._settings)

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
        is_float = prefix.rpartition(".")[2] in _IN_FLOATS
        if is_float or (label := self.description.shared_label(list(sources))) == FLOAT:
            return UnquantizedLinearMethod()
        return CompressedLinear(prefix) if label == COMPRESSED else QuantizedLinear(label, sources)

    def _for_experts(self, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        from ascend_overlay.runner.layers.fused_moe import QuantizedExperts

        name, parts = normalize(prefix), [part for parts in STACKED.values() for part in parts]
        layers = (f"{name}.{n}.{part}" for n in range(layer.global_num_experts) for part in parts)
        if all(self.description.label_of(each) == FLOAT for each in layers):
            return None
        return QuantizedExperts(layer.moe_config, self.description)
