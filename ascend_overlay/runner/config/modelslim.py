"""Selects the overlay's loader for a quantized checkpoint, and checks that it can be served."""

from typing import TYPE_CHECKING

from ascend_overlay.blockers import Blocker, Refusal
from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError
from ascend_overlay.weights import methods
from ascend_overlay.weights.description import METHOD
from ascend_overlay.weights.hub import is_export

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

LOAD_FORMAT = "modelslim"
_ACCEPTED_FORMATS = ("auto", "safetensors", "sharded_state", LOAD_FORMAT)


def claim_checkpoint(model: "ModelConfig") -> None:
    """Give any quantized checkpoint our method, or raise if --quantization does not fit it."""
    settings = model.model_arch_config.quantization_config
    method = methods.stored_method(settings or {})
    if not method and is_export(model.model, model.revision, settings):
        method = METHOD
    methods.check_flag(model.quantization, model.model, method)
    if not method:
        return
    methods.check_method(method)
    model.quantization = METHOD
    configs = model.hf_config, model.hf_text_config
    names = "quantization_config", "compression_config"
    for each in settings, *(getattr(config, name, None) for config in configs for name in names):
        if each is not None:
            methods.claim(each)


def use_modelslim_loader(config: "VllmConfig", device: Device) -> None:
    """Set the load format to the ModelSlim loader's, or raise a start-up error."""
    model = config.model_config
    load = config.load_config
    if model.attn_type == "encoder_only":
        raise OverlayError(
            f"{model.model} is a quantized encoder, which is not supported yet. Serve an "
            "unquantized checkpoint."
        )
    if load.load_format not in _ACCEPTED_FORMATS:
        why = f"--load-format {load.load_format} cannot read a quantized checkpoint."
        raise Refusal.of(Blocker("--load-format", why, "Leave it out.", {"--load-format": None}))
    load.load_format = LOAD_FORMAT
    if config.quant_config.is_compressed:
        _check_compressed(config, device)


def _check_compressed(config: "VllmConfig", device: Device) -> None:
    """Check that the device, the model and the parallel sizes allow W8A8SC weights."""
    name = config.model_config.model
    if not device.decodes_compressed_weights:
        raise OverlayError(
            f"{name} is W8A8SC, which only a 310P can decode, and not the {device.name}. Serve "
            "the W8A8S export that it was compressed from."
        )
    if config.parallel_config.pipeline_parallel_size > 1 or config.model_config.is_moe:
        raise OverlayError(
            f"{name} is W8A8SC, which serves neither --pipeline-parallel-size nor a mixture of "
            "experts. Serve the W8A8S export that it was compressed from."
        )
