"""Holds a worker's adapters, and adds them to the outputs of its model's linear layers.

A layer takes adapters only if the profile run has shown that each token passes through its `apply`.
An adapter for any other is refused, as its weights would silently go unused.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.layers import LoRAMapping
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from ascend_overlay.devices.interface import Device
from ascend_overlay.runner.lora.catalog import Reading
from ascend_overlay.runner.lora.files import CONFIG, AdapterCopy
from ascend_overlay.runner.lora.manager import WorkerManager
from ascend_overlay.runner.lora.punica import MaskedPunicaWrapper, Matrices

_MADE_UP_SHARE = 0.2  # of a layer's input, which a made-up adapter adds to its output


class _Slots(NamedTuple):
    name: str
    layer: BaseLinearLayerWithLoRA
    matrices: Matrices


class Adapters:
    """Holds a copy of each adapter in the engine's catalog, and the slots of one model."""

    manager: WorkerManager  # once there is a model
    _punica: MaskedPunicaWrapper

    def __init__(self, config: VllmConfig, device: Device) -> None:
        self._config, self._device = config, device
        self._num_slots: int = config.lora_config.max_loras
        self._copies: dict[str, AdapterCopy] = {}  # by digest
        self._slots: dict[nn.Module, _Slots] = {}  # by the model's layer
        self._served: set[str] = set()  # names of layers
        self._next_slots: Tensor | None = None  # of each token of the coming step, on the host
        self._in_use: Tensor | None = None  # the same on the device, within a forward pass
        self._is_profiling = False

    # Start-up.

    def create_slots(self, model: nn.Module) -> None:
        """Give each linear layer of a newly loaded model its slots."""
        self.manager = WorkerManager(model, self._config, self._copies)
        (self._punica,) = self.manager.slots.punica_wrapper_mapping.values()
        for name, layer in self.manager.slots.modules.items():
            matrices = Matrices.copied_from(layer.lora_a_stacked, layer.lora_b_stacked)
            layer.lora_a_stacked, layer.lora_b_stacked = matrices.stacked(self._num_slots)
            self._slots[layer.base_layer] = _Slots(name, layer, matrices)

    def attach(self) -> None:
        """Extend `apply` of each layer's method, which precedes the ranks' all-reduce."""
        for method in {x.layer.base_layer.quant_method for x in self._slots.values()}:
            method.apply = partial(self._apply, partial(type(method).apply, method))

    @contextmanager
    def profiling(self, num_tokens: int) -> Iterator[None]:
        """Have a dummy step use the slots, and note the layers that can."""
        self._next_slots = torch.zeros(num_tokens, dtype=torch.int64, device="cpu")
        self._is_profiling = True
        try:
            yield
        finally:
            self._is_profiling = False

    def make_up_one(self) -> None:
        """Put a random adapter of rank 1 in slot 0, so that a replay with stale slots differs.

        It may stay there, as vLLM zeroes a slot before it fills it.
        """
        generator = torch.Generator().manual_seed(0)
        for _, layer, _ in self._slots.values():
            for a, b in zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True):
                for row, size in (a[0, 0, 0], a.shape[-1] ** -0.5), (b[0, 0, :, 0], _MADE_UP_SHARE):
                    values = torch.randn(len(row), generator=generator, device="cpu")
                    row.copy_((values * size).to(row.dtype))

    def tensors(self) -> list[Tensor]:
        """Return every tensor of the slots."""
        return [x for _, _, (a, b) in self._slots.values() for x in (a, *b)]

    def inherit(self, earlier: "Adapters") -> None:
        """Take over the adapters of a runner that is dropped. Steps put them in slots again."""
        self._copies, self._served = earlier._copies, earlier._served

    # What the engine's catalog asks for.

    def read(self, request: LoRARequest) -> Reading:
        """Copy and check an adapter. It does not raise, as the engine needs every rank's answer."""
        if not self._slots:
            return Reading(error="The engine has no weights to check it against. Wake it first.")
        try:
            folder = Path(get_adapter_absolute_path(request.lora_path))
            if not (folder / CONFIG).is_file():
                missing = LoRAAdapterNotFoundError(request.lora_name, request.lora_path)
                return Reading(error=f"It has no {CONFIG}. {missing}")  # which the server looks for
            copy = AdapterCopy(folder, self._config.lora_config)
            modules, taken = self.manager.check(copy, sorted(self._served))
        except Exception as error:
            return Reading(error=str(error) or repr(error))
        if self._copies.setdefault(copy.digest, copy) is not copy:
            copy.close()
        return Reading(copy.digest, frozenset(modules), frozenset(taken))

    def keep(self, numbers: Mapping[str, int]) -> None:
        """Drop all adapters but these, which are given by digest with their `lora_int_id`."""
        for digest in self._copies.keys() - numbers.keys():
            self._copies.pop(digest).close()
        loaded = self.manager.list_adapters() if self._slots else set()
        for number in loaded - set(numbers.values()):
            self.manager.remove_adapter(number)

    # A step.

    def activate(self, token_ids: Sequence[int], requests: set[LoRARequest]) -> None:
        """Put a step's adapters in slots. `token_ids` has each token's `lora_int_id`, or 0."""
        if requests:
            self.manager.set_active_adapters(requests, LoRAMapping(token_ids, ()))
            self._next_slots = self._punica.token_lora_indices

    def take_slots(self) -> Tensor | None:
        """Return the slot of each of this step's tokens, or None if none has an adapter."""
        slots, self._next_slots = self._next_slots, None
        return slots

    @contextmanager
    def in_use(self, slots: Tensor) -> Iterator[None]:
        """Apply the adapters for one forward pass. `slots` is on the device."""
        self._punica.select(slots)
        self._in_use = slots
        try:
            yield
        finally:
            self._in_use = None

    def _apply(
        self, plain: Callable[..., Tensor], base: nn.Module, x: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        y = plain(base, x, bias)
        if self._in_use is None or base not in self._slots:
            return y
        name, layer, matrices = self._slots[base]
        widths = layer.input_size, sum(layer.output_slices)
        if self._is_profiling and all(
            (each.dtype, each.shape[-1], each.shape[:-1].numel())
            == (matrices.a.dtype, width, len(self._in_use))
            for each, width in zip((x, y), widths, strict=True)
        ):
            self._served.add(name)
        if name in self._served:
            # The Transformers backend adds a batch dimension.
            pair = (y, x) if x.dim() == 2 else (y.view(-1, widths[1]), x.flatten(0, -2))
            stacked = layer.lora_a_stacked, layer.lora_b_stacked
            self._punica.add_lora_linear(*pair, *stacked, 1, layer.output_slices, matrices=matrices)
        return y
