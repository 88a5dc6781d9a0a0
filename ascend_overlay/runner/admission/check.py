"""Refuses a model that has a layer or an option which the overlay does not implement.

The check comes once vLLM has built the model, and before it reads any weight.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.runner.admission.compared import caution_for
from ascend_overlay.runner.admission.options import options_of
from ascend_overlay.runner.admission.rules import Rule, rule_of
from ascend_overlay.runner.attention.rows import RowCache
from ascend_overlay.runner.layers.mla import DeviceMLAWrapper

_IS_BUILDING = ContextVar("is_building", default=False)
_FOR_CUDA = "vLLM's code for it is written for NVIDIA's GPUs"


def build_and_admit(
    build: Callable[[], nn.Module], config: VllmConfig, model_config: ModelConfig
) -> nn.Module:
    """Return the model that `build` makes, or raise OverlayError with every reason against it."""
    if _IS_BUILDING.get():  # a multimodal model builds its language model
        return build()
    token = _IS_BUILDING.set(True)
    try:
        model = build()
    except NotImplementedError as error:
        raise _refusal(model_config, [f"vLLM cannot build it for this device: {error}"]) from error
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        is_cudas = any(_is_for_cuda(frame.f_globals.get("__name__", "")) for frame, _ in frames)
        if is_cudas and not isinstance(error, OverlayError | torch.OutOfMemoryError):
            raise _refusal(model_config, [_FOR_CUDA]) from error
        raise
    finally:
        _IS_BUILDING.reset(token)
    with set_current_vllm_config(config):
        if reasons := reasons_against(model):
            raise _refusal(model_config, reasons)
    # A draft model cannot change the text, as the target verifies every token.
    is_target = model_config.runner_type != "draft"
    caution = caution_for(model_config.architectures[0])
    if caution and is_target and get_world_group().is_first_rank:
        logger.warning("%s", caution)
    return model


def reasons_against(model: nn.Module) -> list[str]:
    """Return a clause for each distinct fault, with the first layer that has it."""
    layers_by_fault: dict[str, list[str]] = defaultdict(list)
    for name, fault in _faults(model):
        layers_by_fault[fault].append(name)
    reasons = [f"{fault} ({_first_of(names)})" for fault, names in layers_by_fault.items()]
    if any(_is_for_cuda(type(layer).__module__) for layer in model.modules()):
        reasons.append(_FOR_CUDA)
    if hasattr(model, "get_model_state_cls"):
        reasons.append("it keeps a state of its own between steps (get_model_state_cls)")
    return reasons


def _is_for_cuda(module_name: str) -> bool:
    """Return whether it is model code that calls CUDA's kernels itself, and not through layers."""
    return module_name.startswith("vllm.models.") and "nvidia" in module_name.split(".")


def _faults(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield a layer's name with each thing about it that is not served."""
    layers = dict(model.named_modules())
    mla = {name: x for name, x in layers.items() if isinstance(x, DeviceMLAWrapper)}
    within_mla = {part for layer in mla.values() for part in layer.cache_holders()}
    for name, layer in layers.items():
        if rule := rule_of(layer):
            for option in _unserved_options(layer, rule):
                yield name, f"its {rule.subject} uses {option}"
        elif isinstance(layer, RowCache):  # of a model of our own, whose config has been checked
            continue
        elif isinstance(layer, AttentionLayerBase) and layer not in within_mla:
            yield name, f"it has a layer of the kind {type(layer).__name__}"
    if mla and (first := next(iter(mla.items())))[1].skip_topk:
        yield (
            first[0],
            "a pipeline stage begins with a layer that reuses an earlier indexer's selection; set "
            "VLLM_PP_LAYER_PARTITION so that each stage begins at a layer with an indexer",
        )


def _unserved_options(layer: nn.Module, rule: Rule) -> Iterator[str]:
    options = options_of(layer)
    if options is None:
        yield f"a {type(layer).__name__} that was built in an unknown way"
        return
    rule.complete(layer, options)
    any_value = rule.any_value.split()
    for name, value in options.items():
        plain = _plain(value)
        if name not in any_value and plain not in rule.some_values.get(name, ()):
            is_name_enough = plain is True or plain in ("Tensor", "Parameter", "list")
            yield name if is_name_enough else f"{name}={plain}"


def _plain(value: object) -> object:
    """Return a number or a string as it is, and anything else as the name of its class."""
    if value is None or isinstance(value, str | int | float):
        return value
    return value.__name__ if isinstance(value, type) else type(value).__name__


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _refusal(model_config: ModelConfig, reasons: list[str]) -> OverlayError:
    fix = "Serve another model."
    if any("is_mm_prefix_lm" in reason for reason in reasons):
        fix = "Serve another model. With --language-model-only, is_mm_prefix_lm is not used."
    return OverlayError(
        f"{model_config.model} is not supported yet: {'; '.join(reasons)}.", fix=fix
    )
