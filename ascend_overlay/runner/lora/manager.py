"""Uses vLLM's LoRA managers for slots, names and shards, and checks that an adapter fits.

vLLM's LoRA layers only hold the slots here. The model keeps its own layers, so that all else that
walks it, or names its weights, finds it as it is without LoRA.
"""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.lora.layers import (
    BaseLayerWithLoRA,
    ColumnParallelLinearWithLoRA,
    MergedColumnParallelLinearVariableSliceWithLoRA,
    MergedColumnParallelLinearWithLoRA,
)
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from ascend_overlay.devices.selection import current_device
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.lora.files import AdapterCopy
from ascend_overlay.weights.linear import segment_rows


class SlotManager(LRUCacheLoRAModelManager):
    """Gives slots to the linear layers alone: not to experts, the embedding or a head."""

    modules: dict[str, BaseLinearLayerWithLoRA]

    def _create_lora_modules(self) -> None:
        layers = dict(self.model.named_modules(remove_duplicate=False))
        self._linear = {
            name: layer
            for name, layer in layers.items()
            if isinstance(layer, LinearBase) and "lm_head" not in name
        }
        self.supported_lora_modules = list({name.rpartition(".")[2] for name in self._linear})
        self.supported_modules_to_save: set[str] = set()
        # vLLM finds a layer's device by its weight, which our quantized layers hold elsewhere.
        quantized = {layer for layer in self._linear.values() if not hasattr(layer, "weight")}
        for layer in quantized:
            layer.weight = torch.empty(0, device=current_device().torch_device)
        super()._create_lora_modules()
        for layer in quantized:
            del layer.weight
        for parent in layers.values():
            for name, child in list(parent._modules.items()):
                if isinstance(child, BaseLayerWithLoRA):
                    setattr(parent, name, child.base_layer)
        self.modules = {name: x for name, x in self.modules.items() if _settle_shards(x)}
        self._rows = {name: segment_rows(x.base_layer) for name, x in self.modules.items()}
        for name, layer in self.modules.items():
            path, _, leaf = name.rpartition(".")
            is_one_piece = type(layer) is ColumnParallelLinearWithLoRA and layer.tp_size > 1
            if leaf == "in_proj" and isinstance(layers[path], MambaMixer2) and is_one_piece:
                self._rows[name] = _share_one_group(layer, layers[path])

    def _match_target_modules(self, module_name: str) -> bool:
        return module_name in self._linear and super()._match_target_modules(module_name)

    def check_fit(self, adapter: LoRAModel, layer_names: Iterable[str]) -> set[str]:
        """Return the adapter's modules that these layers take. Raise ValueError if one misfits."""
        taken = set()
        for name in layer_names:
            layer = self.modules[name]
            is_fused = isinstance(layer, MergedColumnParallelLinearWithLoRA)
            names = self.packed_modules.get(name, []) if is_fused else []
            parts = [self._get_lora_layer_weights(adapter, each) for each in names]
            if not any(parts) and (
                not is_fused or isinstance(layer, MergedColumnParallelLinearVariableSliceWithLoRA)
            ):
                parts = [self._get_lora_layer_weights(adapter, name)]
            if any(parts):
                _check_shapes(layer, parts, self._rows[name])
                taken |= {part.module_name for part in parts if part}
        return taken


def _settle_shards(layer: BaseLinearLayerWithLoRA) -> bool:
    """Report whether vLLM divides an adapter among the ranks as it does the layer's weight."""
    if layer.tp_size == 1:
        return True
    if type(layer) is ColumnParallelLinearWithLoRA and layer.is_merged_col_linear:
        # vLLM takes it for two halves. Qwen3-Next's projections are of one piece.
        sizes = layer.base_layer.output_sizes
        layer.is_merged_col_linear = len(sizes) > 1
        return len(set(sizes)) == 1
    return not getattr(layer.base_layer, "replicated_shard_ids", None)


def _share_one_group(layer: BaseLinearLayerWithLoRA, mixer: MambaMixer2) -> list[int]:
    """Give every rank Mamba 2's one B and C, as its weight does. Return the checkpoint's rows."""
    rows = [mixer.intermediate_size] * 2 + [2 * mixer.ssm_state_size, mixer.num_heads]

    def slice_lora_b(lora_b: Tensor) -> Tensor:
        gate, x, group, time_step = lora_b.split(rows)
        gate, x, time_step = (y.chunk(layer.tp_size)[layer.tp_rank] for y in (gate, x, time_step))
        return torch.cat((gate, x, group, time_step))

    layer.slice_lora_b = slice_lora_b
    return rows


def _check_shapes(
    layer: BaseLinearLayerWithLoRA, parts: list[LoRALayerWeights | None], rows: list[int]
) -> None:
    """Check each matrix's size. vLLM would pad one that is too small, and raise in a step."""
    inputs = layer.base_layer.input_size
    if len(parts) == 1:
        rows = [sum(rows)]
    elif len(parts) != len(rows):  # a module covers several parts, and vLLM finds out which
        layer.expand_packed_lora(*([x and getattr(x, f"lora_{n}") for x in parts] for n in "ab"))
        rows = [len(part.lora_b) if part else 0 for part in parts]
    for part, outputs in zip(parts, rows, strict=True):
        if part is None:
            continue
        found = [list(part.lora_a.shape), list(part.lora_b.shape)]
        if found != (needed := [[part.rank, inputs], [outputs, part.rank]]):
            raise ValueError(
                f"The A and B of {part.module_name} have the shapes {found[0]} and {found[1]}. "
                f"At rank {part.rank} this model needs {needed[0]} and {needed[1]}, so the adapter "
                "is for another model, or its config is not its own."
            )


def _check_values(weights: LoRALayerWeights) -> None:
    """Check that both matrices are there and finite, as every request is multiplied by them."""
    name, a, b = weights.module_name, weights.lora_a, weights.lora_b
    if a is None or b is None:
        raise ValueError(f"{name} lacks its lora_{'A' if a is None else 'B'}.")
    if not (a.isfinite().all() and (b * weights.scaling).isfinite().all()):
        raise ValueError(f"{name} has values that are not finite in {a.dtype}.")


class WorkerManager(LRUCacheWorkerLoRAManager):
    """Loads adapters from the worker's copies. A request's `lora_path` is its adapter's digest."""

    _manager_cls = SlotManager
    _adapter_manager: SlotManager

    def __init__(
        self, model: nn.Module, config: VllmConfig, copies: Mapping[str, AdapterCopy]
    ) -> None:
        super().__init__(config, torch.device("cpu"), {})
        self._copies = copies
        self.create_lora_manager(model, config)
        self.slots = self._adapter_manager
        del model.lora_manager  # through which a model that sleep has emptied would keep its layers

    def check(self, copy: AdapterCopy, layer_names: Collection[str]) -> tuple[set[str], set[str]]:
        """Return an adapter's modules, and those that these layers take, or raise ValueError."""
        tensors = copy.tensors()
        for name in sorted(tensors):
            if not (isinstance(tensor := tensors[name], Tensor) and tensor.is_floating_point()):
                raise ValueError(f"{name} is no tensor of floats.")
        adapter = self._parse(copy, tensors, 1)
        for name in sorted(adapter.loras):
            _check_values(adapter.loras[name])
        # vLLM passes over a saved embedding, which the adapter was trained with.
        saved = {name for name in tensors if name.endswith(".base_layer.weight")}
        modules = {*adapter.loras, *adapter.modules_to_save, *saved}
        return modules, self.slots.check_fit(adapter, layer_names)

    def _apply_adapters(self, lora_requests: Iterable[LoRARequest]) -> None:
        # Those in slots go first, or a new one could evict one that this step needs.
        in_slots = self.slots.lora_index_to_id
        super()._apply_adapters(sorted(lora_requests, key=lambda x: x.lora_int_id not in in_slots))

    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        if (copy := self._copies.get(lora_request.lora_path)) is None:
            raise OverlayError(
                "A worker cannot load an adapter by itself, as the prefix cache must know its "
                "content. Use the engine's add_lora, or name the adapter in a request."
            )
        return self._parse(copy, copy.tensors(), lora_request.lora_int_id)

    def _parse(self, copy: AdapterCopy, tensors: dict[str, Tensor], number: int) -> LoRAModel:
        mapper = getattr(self.slots.model, "hf_to_vllm_mapper", None)
        return LoRAModel.from_lora_tensors(
            number,
            tensors,
            copy.settings,
            device="cpu",
            dtype=self.lora_config.lora_dtype,
            weights_mapper=mapper and mapper.get_rename_mapper(),
            skip_prefixes=getattr(self.slots.model, "lora_skip_prefixes", None),
        )
