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
        from ascend_overlay.runner.modelslim.load import load_export

        if model_config.quantization:
            load_export(model, model_config, self.download_model(model_config))
        else:  # vLLM gives a draft the target's loader
            self._load_float_draft(model, model_config)

    def _load_float_draft(self, draft: Any, draft_config: Any) -> None:
        from vllm.config import get_current_vllm_config, replace
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

        from ascend_overlay.runner.modelslim import quarot

        loader = DefaultModelLoader(replace(self.load_config, load_format="auto"))
        loader.load_weights(draft, draft_config)
        config = get_current_vllm_config()
        if config.speculative_config.uses_target_hidden_states:
            folder, target = self.download_model(config.model_config), config.model_config
            file = config.quant_config.description.file
            rotation = quarot.read_rotation(folder, file, target.get_hidden_size())
            if rotation is not None:
                quarot.fit_to_rotation(draft, rotation, folder)
