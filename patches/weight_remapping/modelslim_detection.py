import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _detect_first(original: Callable[..., None]) -> Callable[..., None]:
    def _verify_quantization(self: Any) -> None:
        from ascend_overlay.runner.config.modelslim import claim_checkpoint

        claim_checkpoint(self)
        original(self)

    return _verify_quantization


def _probe() -> Evidence:
    from transformers import Qwen3Config
    from vllm.config import ModelConfig

    with tempfile.TemporaryDirectory() as folder:
        Qwen3Config(architectures=["Qwen3ForCausalLM"]).save_pretrained(folder)
        Path(folder, "quant_model_description.json").write_text('{"lm_head.weight": "W8A8"}')
        found = ModelConfig(folder, skip_tokenizer_init=True, dtype="float32").quantization
    return Evidence(found is None, f"an export's quantization is taken to be {found}")


PATCH = Patch(
    id="modelslim-detection",
    family=Family.WEIGHT_REMAPPING,
    kind=Kind.WRAP,
    targets={"vllm.config.model:ModelConfig._verify_quantization": _detect_first},
    versions=">=0.34.0",
    reason=(
        "Without --quantization, vLLM takes an export for a float model, as its config.json says "
        "nothing of quantization. It gives AWQ, GPTQ, compressed-tensors, FP8 and MXFP4 "
        "checkpoints to its own methods, which need GPU kernels, so their quant_method is changed "
        "to ours."
    ),
    remove_when="A quantization method can claim a checkpoint by the files beside its config.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM asks methods only about config.json."),
    probe=_probe,
    relies_on=(
        "vllm.config.model:ModelConfig.hf_text_config",
        "vllm.config.model:ModelConfig.model_arch_config",
        "vllm.config.model_arch:ModelArchitectureConfig.quantization_config",
    ),
)
