"""The loader that vLLM is given. It imports no layer, as it is registered while they import."""

from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ascend_overlay.weights.hub import weights_folder


class ModelSlimLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> Path:
        cache = self.load_config.download_dir
        return weights_folder(model_config.model, model_config.revision, cache)

    def weight_files(self, folder: Path) -> list[Path]:
        """Lists the files that are loaded, which a KV connector compares with those it samples."""
        from ascend_overlay.weights.tensor_files import find_files

        return list(folder.glob("model-rank-*-part-*.safetensors")) or find_files(folder)

    def load_weights(self, model: Any, model_config: Any) -> None:
        from vllm.config import replace
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        from ascend_overlay.runner.modelslim.load import load_export

        if model_config.quantization:
            load_export(model, model_config, self.download_model(model_config))
        else:  # a draft in floats, which vLLM gives the target's loader
            floats = DefaultModelLoader(replace(self.load_config, load_format="auto"))
            floats.load_weights(model, model_config)
