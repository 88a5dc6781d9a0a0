"""Loads a quantized checkpoint. Quantized layers read their own tensors; vLLM loads the rest."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.devices.selection import current_device
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.paged import use_int8_cache
from ascend_overlay.runner.layers.mla import DeviceMLAWrapper
from ascend_overlay.runner.layers.quantized_norm import fuse_norms_with_quantization
from ascend_overlay.runner.modelslim.mtp import as_stored, is_mtp_name
from ascend_overlay.runner.modelslim.quarot import refuse_adapters
from ascend_overlay.weights import float_tensors, int4, kv_scales, w8a8sc
from ascend_overlay.weights.description import Description
from ascend_overlay.weights.names import TIED_HEAD
from ascend_overlay.weights.quant_weight import ReadsOwnTensors, Shard
from ascend_overlay.weights.tensor_files import TensorFiles, find_files


def load_export(model: nn.Module, model_config: ModelConfig, folder: Path) -> None:
    description = get_current_vllm_config().quant_config.description
    if get_current_vllm_config().lora_config:
        refuse_adapters(folder, description.file, model_config.get_hidden_size())
    float_tensors.mark_unloaded(model)
    if description.is_compressed:
        group = get_tp_group()
        files = TensorFiles(w8a8sc.files_by_rank(folder, group.world_size)[group.rank_in_group])
        float_tensors.add_linear_biases(model, files, description)
        load_quantized_layers(model, files)
        float_tensors.load_norm_biases(model, files)
        w8a8sc.load_divided_floats(model, files)
        return

    files, text = TensorFiles(find_files(folder)), model_config.hf_text_config
    is_draft = model_config.runner_type == "draft"

    def is_wanted(name: str) -> bool:
        return is_mtp_name(name, get_current_vllm_config().model_config.hf_text_config) == is_draft

    _match_description(files, description, is_wanted)
    if is_draft:
        model = as_stored(model, files, text.hidden_size)
    if getattr(text, "attention_k_eq_v", False):  # Gemma 4, whose global layers store no v_proj
        for number, kind in enumerate(text.layer_types):
            if kind == "full_attention":
                attention = f"model.layers.{number}.self_attn"
                files.alias(f"{attention}.v_proj", f"{attention}.k_proj")
    kept = [TIED_HEAD] if _scores_by_own_lm_head(model_config) else []
    if kept and TIED_HEAD not in files:
        files.refuse_missing(kept)
    float_tensors.discard_other_stages(model, files, kept)
    float_tensors.discard_other_experts(model, files)
    float_tensors.add_linear_biases(model, files, description)
    load_quantized_layers(model, files)
    load_kv_scales(model, files, model_config.get_total_num_kv_heads(), is_wanted)
    float_tensors.load_norm_biases(model, files)
    if not kept:
        float_tensors.discard_tied_head(model, files)
    float_tensors.load_floats(model, files, description)
    float_tensors.refuse_unloaded(model, files)
    fit_to_device(model)


def fit_to_device(model: nn.Module) -> None:
    """Widen the loaded matrices and fuse their norms, as far as the device gains by that."""
    device, cache = current_device(), get_current_vllm_config().cache_config
    if device.widens_int4:
        int4.widen_if_room(model, device, cache.kv_cache_memory_bytes)
    if not (device.is_host or get_current_vllm_config().lora_config):  # adapters read floats
        fuse_norms_with_quantization(model)


def _scores_by_own_lm_head(model_config: ModelConfig) -> bool:
    """Report whether vLLM makes a reranker's head from an untied LM head, which it then drops."""
    text = model_config.hf_text_config
    if model_config.convert_type != "classify" or getattr(text, "tie_word_embeddings", False):
        return False
    return any(getattr(x, "classifier_from_token", None) for x in (model_config.hf_config, text))


def _match_description(
    files: TensorFiles, description: Description, is_wanted: Callable[[str], bool]
) -> None:
    files.discard(name for name in files.left if not is_wanted(name))
    if missing := [name for name in description.labels if name not in files and is_wanted(name)]:
        files.refuse_missing(missing[:3])


def load_quantized_layers(model: nn.Module, files: TensorFiles) -> None:
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, ReadsOwnTensors):
            method.load(layer, files)


def load_kv_scales(
    model: nn.Module, files: TensorFiles, kv_heads: int, is_wanted: Callable[[str], bool]
) -> None:
    device, group = current_device(), get_tp_group()
    cached = get_current_vllm_config().compilation_config.static_forward_context
    layers = {name: layer for name, layer in cached.items() if isinstance(layer, Attention)}
    layers |= {m.prefix: m for m in model.modules() if isinstance(m, DeviceMLAWrapper)}
    unused = get_current_vllm_config().quant_config.description.has_dynamic_cache
    for name, layer in layers.items():
        root = "mtp" if name.startswith("mtp.") else "model"
        if not is_wanted(attention := f"{root}.layers.{extract_layer_index(name)}.self_attn"):
            continue
        if isinstance(layer, DeviceMLAWrapper):
            if layer.indexer is not None:
                layer.rotations = kv_scales.read_rotations(files, attention, layer.indexer, device)
            if scales := _read_scales(files, attention, ["latent"], Shard(1, 0, 1)):
                layer.use_int8_cache(*scales)
        else:
            sizes = kv_heads * layer.head_size, layer.num_kv_heads * layer.head_size
            channels = Shard.of(*sizes, group.rank_in_group, group.world_size)
            if scales := _read_scales(files, attention, ["key", "value"], channels):
                use_int8_cache(layer, scales)
        unused |= kv_scales.discard_ranges(files, attention)
    if unused:
        logger.warning(
            "The checkpoint was made for a quantized KV cache of a kind that this model lacks on "
            "the %s. Its cache stays in %s.",
            device.name,
            torch.get_default_dtype(),
        )


def _read_scales(
    files: TensorFiles, attention: str, kinds: list[str], channels: Shard
) -> list[QuantParams] | None:
    device = current_device()
    if not device.has_int8_cache:
        return None
    return kv_scales.read_ranges(files, attention, kinds, channels, device)
