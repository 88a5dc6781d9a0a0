"""Loads a checkpoint's unquantized tensors through vLLM, and reports missing or extra ones."""

from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer
from vllm.model_executor.utils import set_weight_attrs

from ascend_overlay.devices.selection import current_device
from ascend_overlay.errors import OverlayError, nearest
from ascend_overlay.weights.description import FLOAT, Description
from ascend_overlay.weights.formats.modelslim import SUFFIXES
from ascend_overlay.weights.linear import QuantizedInput, segment_rows
from ascend_overlay.weights.names import (
    HASH_TABLE,
    IN_FLOATS,
    TIED_HEAD,
    fuse,
    normalize,
    parts_of,
    stored_forms,
    unpacked,
)
from ascend_overlay.weights.placement import PlacementCheck
from ascend_overlay.weights.quant_weight import (
    Shard,
    Source,
    as_floats,
    read_weight,
    warn_of_widening,
)
from ascend_overlay.weights.tensor_files import AGAIN, FLOATS, TensorFiles

_SMOOTHED = (".qkv_proj", ".o_proj", ".gate_up_proj", ".down_proj")
_BUFFERS = ("e_score_correction_bias", "layer_scalar")  # in transformers
_COPY_BUFFERS = (
    "ModelSlim leaves out a model's buffers, unless its adapter saves them. Add these tensors to "
    "the export from the float checkpoint."
)


def discard_other_stages(model: nn.Module, files: TensorFiles, kept: Collection[str]) -> None:
    """Discard the tensors of other pipeline stages, and of parts that are switched off."""
    absent = tuple(
        f"{normalize(name)}."
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PPMissingLayer | StageMissingLayer)
    )
    files.discard(name for name in files.left if name.startswith(absent) and name not in kept)


def discard_other_experts(model: nn.Module, files: TensorFiles) -> None:
    """Discard the experts of other workers, which vLLM would drop only once they were widened."""
    remote = {
        f"{normalize(layer.layer_name)}.{number}"
        for layer in model.modules()
        if isinstance(layer, RoutedExperts) and layer.expert_map is not None
        for number, local in enumerate(layer.expert_map.tolist())
        if local < 0
    }
    files.discard(name for name in files.left if name.rsplit(".", 2)[0] in remote)


def discard_tied_head(model: nn.Module, files: TensorFiles) -> None:
    """Discard the checkpoint's LM head if the model uses its embedding, which must be the same."""
    owners = (model.get_submodule(x.rpartition(".")[0]) for x, _ in model.named_parameters())
    if TIED_HEAD not in files.left or any(isinstance(x, ParallelLMHead) for x in owners):
        return
    if (name := "model.embed_tokens.weight") in files:
        head, embedding = files.read(TIED_HEAD), files.read(name)
        if head.dtype == embedding.dtype and not torch.equal(head, embedding):
            advice = "If the model can have its own, set tie_word_embeddings to false."
            files.refuse(
                TIED_HEAD, "differs from the embedding, to which the model ties it", advice
            )
    files.discard(name for name in files.left if name.startswith("lm_head."))


def add_linear_biases(model: nn.Module, files: TensorFiles, description: Description) -> None:
    """Add a bias parameter to each linear layer that has one only in the checkpoint.

    ModelSlim's smoothing of outliers cancels a norm's new bias by one in the next layer.
    """
    for name, layer in model.named_modules():
        is_smoothed = isinstance(layer, LinearBase) and name.endswith(_SMOOTHED)
        stored = (f"{source}.bias" in files for source in description.sources(name))
        if is_smoothed and any(stored) and layer.bias is None:
            _give_bias(layer)


def _give_bias(layer: LinearBase) -> None:
    """Give a layer a bias, which holds NaN until it is loaded."""
    rows = sum(layer.output_partition_sizes)
    device = current_device().torch_device
    layer.bias = nn.Parameter(torch.full((rows,), torch.nan, device=device), requires_grad=False)
    set_weight_attrs(layer.bias, {"output_dim": 0, "weight_loader": layer.weight_loader})


def load_norm_biases(model: nn.Module, files: TensorFiles) -> None:
    """Load the biases that ModelSlim's smoothing gives RMS norms.

    vLLM's norms have no bias, so a forward hook adds it.
    """
    for name, norm in model.named_modules():
        if not isinstance(norm, RMSNorm):
            continue
        _discard_copies(files, normalize(name))
        if (bias := f"{normalize(name)}.bias") in files.left:
            values = files.take(bias, norm.weight.shape, dtypes=FLOATS)
            if values.any():
                norm.smoothing_bias = values.to(norm.weight.dtype, copy=True).to(norm.weight.device)
                norm.register_forward_hook(_add_bias)


def smoothing_bias(norm: nn.Module) -> Tensor | None:
    """Return the bias that `load_norm_biases` has given a norm, if any."""
    return getattr(norm, "smoothing_bias", None)


def _discard_copies(files: TensorFiles, norm: str) -> None:
    """Discards the second copy of a smoothed norm's tensors, which older tools write."""
    for leaf in "weight", "bias":
        copy = f"{norm}.module.{leaf}"
        original = f"{norm}.{leaf}"
        if copy in files.left and not torch.equal(files.take(copy), files.read(original)):
            advice = "Only one of them fits the layers that follow. Export the model again."
            files.refuse(copy, f"differs from {original}", advice)


def _add_bias(norm: RMSNorm, inputs: tuple[Tensor, ...], out: Any) -> Any:
    """Add the bias to a norm's output, and not to the residual. This is a forward hook."""
    normed, *residual = out if isinstance(out, tuple) else (out,)
    if isinstance(normed, QuantizedInput):  # whose kernel has added it
        return out
    normed = normed + norm.smoothing_bias
    return (normed, *residual) if residual else normed


def load_floats(model: Any, files: TensorFiles, description: Description) -> None:
    """Pass the remaining tensors to the model's `load_weights`, checking names and shapes.

    Every parameter must hold NaN until it is loaded; see `refuse_unloaded`.
    """
    known = {normalize(name): x for name, x in model.state_dict(keep_vars=True).items()}
    known.setdefault(TIED_HEAD, None)  # which a reranker has only while it loads
    layers = {normalize(name): layer for name, layer in model.named_modules()}
    current: list[tuple[str, list[int]]] = []

    placement = PlacementCheck(model)

    def stream() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in placement.tensors():
            current[:] = [(name, list(tensor.shape))]
            yield unpacked(files.as_written(name)), tensor
        # Weights come first, as reading a quantized one also marks its scales as loaded.
        for name in sorted(files.left, key=lambda name: not name.endswith((".weight", "_proj"))):
            if name not in files.left or name.endswith(".rotary_emb.inv_freq"):
                continue
            written = unpacked(files.as_written(name))
            if name not in known and fuse(name) not in known:
                if (renamed := _renamed_by(model, written)) is None:
                    continue
                if normalize(renamed) not in known and fuse(renamed) not in known:
                    _refuse_extra(files, name, description.labels.keys() | known.keys())
            tensor = _read(files, description, name)
            current[:] = [(name, list(tensor.shape))]
            _refuse_oversized(files, name, tensor, layers, known.get(name))
            yield written, tensor

    try:
        model.load_weights(stream())
    except (AssertionError, IndexError, KeyError, RuntimeError, ValueError) as error:
        if not current or isinstance(error, torch.OutOfMemoryError):
            raise
        ((name, shape),) = current
        files.refuse(name, f"has shape {shape}, which does not fit the model")
    placement.finish(files)


def _renamed_by(module: nn.Module, name: str) -> str | None:
    """Return a tensor's name after the mappers of the modules on its path. None drops it."""
    if mapper := getattr(module, "hf_to_vllm_mapper", None):
        if not (mapped := mapper.apply_list([name])):
            return None
        (name,) = mapped
    head, _, rest = name.partition(".")
    if not isinstance(child := getattr(module, head, None), nn.Module):
        return name
    renamed = _renamed_by(child, rest)
    return renamed and f"{head}.{renamed}"


def _awaited(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and the buffers that a checkpoint must fill."""
    saved = model.state_dict(keep_vars=True)
    # Those with an underscore are vLLM's own, such as the scales of an FP8 cache.
    buffers = [(x, tensor) for x, tensor in model.named_buffers() if x in saved and "._" not in x]
    for name, tensor in *model.named_parameters(), *buffers:
        # A pooler reads its projector from other files.
        if tensor.is_floating_point() and tensor.numel() and ".head.projector." not in name:
            yield name, tensor


def mark_unloaded(model: nn.Module) -> None:
    """Fill the model with NaN, so that `refuse_unloaded` finds what nothing has loaded."""
    for _, tensor in _awaited(model):
        tensor.data.fill_(torch.nan)


def refuse_unloaded(model: nn.Module, files: TensorFiles) -> None:
    """Raise a start-up error if any parameter or buffer still holds NaN after loading."""
    for name, _ in model.named_parameters():
        if name.endswith(HASH_TABLE) and name not in files:  # which cannot hold NaN
            files.refuse_missing([name])
    for name, tensor in _awaited(model):
        if tensor.cpu().amax().isnan():  # on the host, as the 310P's arithmetic turns NaN into 0
            owner = model.get_submodule(name.rpartition(".")[0])
            parts, whole = stored_forms(name, getattr(owner, "global_num_experts", 0))
            wanted = parts if any(part in files for part in parts) else whole
            if missing := [part for part in wanted if part not in files]:
                files.refuse_missing(
                    missing[:3], _COPY_BUFFERS if name.endswith(_BUFFERS) else AGAIN
                )
            found = " or ".join(wanted[:3]) + " or the like" * (len(wanted) > 3)
            raise OverlayError(f"{found} holds NaN, or has too few rows. {AGAIN}")


def _refuse_extra(files: TensorFiles, name: str, known: set[str]) -> NoReturn:
    """Raise a start-up error for a tensor that the model has no parameter for."""
    layer, _, leaf = name.rpartition(".")
    if leaf in SUFFIXES and fuse(weight := f"{layer}.weight") in known and weight not in files:
        files.refuse_missing([weight])  # without which the layer was taken for a float one
    files.refuse(name, "is no tensor of this model", nearest(name, known - {name}).strip() or AGAIN)


def _refuse_oversized(
    files: TensorFiles,
    name: str,
    tensor: Tensor,
    layers: dict[str, nn.Module],
    parameter: Tensor | None,
) -> None:
    """Raise a start-up error for a tensor of the wrong size.

    vLLM would silently cut its shard out of one that is too large.
    """
    path = name.rpartition(".")[0]
    fused, _, leaf = fuse(name).rpartition(".")
    if isinstance(experts := layers.get(fused), RoutedExperts) and name.endswith(".weight"):
        moe = experts.moe_config
        sides = [moe.intermediate_size_per_partition * moe.tp_size, moe.hidden_dim]
        if list(tensor.shape) != (wanted := sides[::-1] if leaf == "w2_weight" else sides):
            files.refuse(name, f"has shape {list(tensor.shape)}, and the model needs {wanted}")
        return
    layer = layers.get(path) or layers.get(fused)
    if not isinstance(layer, LinearBase) or tensor.dim() != 1 + name.endswith(".weight"):
        # Such a parameter is replicated or sharded evenly. vLLM checks an embedding, which it pads.
        if parameter is not None and not isinstance(layer, VocabParallelEmbedding):
            ranks = get_tensor_model_parallel_world_size()
            if tensor.numel() not in (parameter.numel(), parameter.numel() * ranks):
                files.refuse(name, f"has shape {list(tensor.shape)}, which does not fit the model")
        return
    totals = segment_rows(layer)
    if path not in layers:
        counts = parts_of(fused)
        first = sum(list(counts.values())[: list(counts).index(path)])
        totals = totals[first : first + counts[path]]
    if list(tensor.shape) != (wanted := [sum(totals), layer.input_size][: tensor.dim()]):
        files.refuse(name, f"has shape {list(tensor.shape)}, and the model needs {wanted}")


def _read(files: TensorFiles, description: Description, name: str) -> Tensor:
    """Take a tensor in floats, dequantizing it if the checkpoint has quantized it."""
    layer, _, leaf = name.rpartition(".")
    if name in description.widened:
        return description.widened[name].read(files, name)
    if leaf == HASH_TABLE:
        return files.take(name, dtypes=(torch.int32, torch.int64))
    if leaf != "weight" or (label := description.label_of(layer)) == FLOAT:
        return files.take(name, dtypes=FLOATS)
    # vLLM needs some weights in floats, such as an embedding or MLA's up-projection.
    if not layer.endswith((*IN_FLOATS, "embed_tokens", "head")):
        warn_of_widening(
            "vLLM's code for this model builds their layers unquantized, or renames them"
        )
    form = description.format_of(label)
    rows, columns = form.size(files, layer)
    source = Source(layer, [Shard(total=rows, start=0, size=rows)])
    all_columns = Shard(total=columns, start=0, size=columns)
    dequantized = as_floats(*read_weight(files, form, [source], all_columns))
    return dequantized.to(torch.get_default_dtype())
