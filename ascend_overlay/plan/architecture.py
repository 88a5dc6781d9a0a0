"""Checks what an architecture's name tells, where there is no model to read."""

from typing import TYPE_CHECKING

from ascend_overlay.blockers import Blocker, Blockers
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.npu.base import Npu
from ascend_overlay.errors import nearest
from ascend_overlay.runner.admission.compared import compared, refused
from ascend_overlay.runner.config import validation
from ascend_overlay.runner.models.deepseek_v4 import config as deepseek_v4

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.engine.arg_utils import EngineArgs


def blockers_by_name(name: str | None, arguments: "EngineArgs", device: Device) -> Blockers:
    """Return what blocks every model of an architecture or, with None, every model."""
    found = Blockers()
    if name == deepseek_v4.ARCHITECTURE:
        found += deepseek_v4.blockers_of_flags(arguments)
    elif arguments.block_size and isinstance(device, Npu):
        with found.about("--block-size"):
            device.check_block_size(arguments.block_size)
    if name:
        _check_name(name, device, found)
    return found


def _check_name(name: str, device: Device, found: Blockers) -> None:
    import transformers
    from vllm.model_executor.models import ModelRegistry

    # vLLM makes some pooling architectures, which neither lists, from generative ones.
    known = {*ModelRegistry.get_supported_archs(), *compared()}
    if reason := refused().get(name):
        found.append(
            Blocker(name, f"{name} is not supported yet: {reason}.", "Serve another model.")
        )
    elif name not in known and name not in dir(transformers):
        why = f"Neither vLLM nor transformers has an architecture {name}."
        fix = f"Give the name under `architectures` in config.json.{nearest(name, known, 0.9)}"
        found.append(Blocker(name, why, fix))
    elif config := _default_config(name):
        with found.about(name):
            validation.check_model("The model", None, config, device)
        with found.about(name):
            validation.check_indexer(
                name, config.get_text_config(), device.has_latent_cache, device
            )


def _default_config(name: str) -> "PretrainedConfig | None":
    """Return transformers' config of the architecture's text, with its defaults, if it has one."""
    from transformers.models.auto import CONFIG_MAPPING, modeling_auto

    for names in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        for model_type in (kind for kind, each in names.items() if each == name):
            try:
                return CONFIG_MAPPING[model_type](architectures=[name])
            except (ImportError, TypeError, ValueError):  # some have no defaults, or need timm
                return None
    return None
