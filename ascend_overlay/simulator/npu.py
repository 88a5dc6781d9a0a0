"""Simulates `torch.npu`, which is also `torch_npu.npu`. Names and signatures are torch_npu's."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ascend_overlay.simulator import graphs, streams, timeline
from ascend_overlay.simulator.aten.compute import GENERATOR
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.refusals import named
from ascend_overlay.simulator.settings import visible_cards

_Device = torch.device | str | int | None


class _Config:
    """Simulates `torch.npu.config`, which can be written but not read."""

    def __setattr__(self, name: str, value: object) -> None:
        if name != "allow_internal_format":
            raise AttributeError(f"torch.npu.config has no setting {name!r}")
        CARD.allow_internal_format = bool(value)


config = _Config()
NPUGraph = graphs.NPUGraph
graph = graphs.graph
graph_pool_handle = graphs.graph_pool_handle
graph_task_group_begin = graphs.graph_task_group_begin
graph_task_group_end = graphs.graph_task_group_end
graph_task_update_begin = graphs.graph_task_update_begin
graph_task_update_end = graphs.graph_task_update_end
is_current_stream_capturing = graphs.is_current_stream_capturing
Event = streams.Event
ExternalEvent = streams.ExternalEvent
Stream = streams.Stream
current_stream = streams.current_stream
default_stream = streams.default_stream
set_stream = streams.set_stream
stream = streams.stream


def get_soc_version() -> int:
    CARD.start()
    return CARD.chip.soc_version


def get_device_name(device_name: _Device = None) -> str:
    _require_this_card(device_name)
    return CARD.chip.device_name


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return CARD.is_started


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return CARD.chip.has_bfloat16


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.float32] + [torch.bfloat16] * CARD.chip.has_bfloat16


def device_count() -> int:
    return len(visible_cards(os.environ))


def current_device() -> int:
    CARD.start()
    return CARD.index


def set_device(device: _Device) -> None:
    CARD.start(_index(device))


def device(device: _Device) -> AbstractContextManager[None]:
    _require_this_card(device)
    return nullcontext()


def set_compile_mode(jit_compile: bool = False) -> None:
    """Do nothing, as the simulator compiles in neither mode."""


def synchronize(device: _Device = None) -> None:
    _require_this_card(device)
    named("synchronize", timeline.wait_for_card)()


def empty_cache() -> None:
    """Do nothing, as memory goes back to the card as soon as it is released."""


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    _require_this_card(device)
    return CARD.free, CARD.settings.memory_bytes


def memory_allocated(device: _Device = None) -> int:
    _require_this_card(device)
    return CARD.allocated


def max_memory_allocated(device: _Device = None) -> int:
    _require_this_card(device)
    return CARD.peak


def memory_reserved(device: _Device = None) -> int:
    return memory_allocated(device)


def max_memory_reserved(device: _Device = None) -> int:
    return max_memory_allocated(device)


def reset_peak_memory_stats(device: _Device = None) -> None:
    _require_this_card(device)
    CARD.peak = CARD.allocated


def memory_stats_as_nested_dict(device: _Device = None) -> dict[str, Any]:
    usage = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    return {f"{kind}_bytes": {"all": dict(usage)} for kind in ("active", "allocated", "reserved")}


def memory_stats(device: _Device = None) -> dict[str, int]:
    _require_this_card(device)
    return torch.accelerator.memory_stats()


def manual_seed(seed: int) -> None:
    GENERATOR.manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def get_rng_state(device: _Device = "npu") -> torch.Tensor:
    return GENERATOR.get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = "npu") -> None:
    GENERATOR.set_state(new_state)


def _is_in_bad_fork() -> bool:
    """Return whether a parent started the runtime. `torch.manual_seed` asks before it seeds."""
    return CARD.is_in_bad_fork


def _require_this_card(device: _Device) -> None:
    # Tensors and torch.accelerator give index 0, whichever card is in use.
    CARD.start(_index(device) or None)


def _index(device: _Device) -> int | None:
    if device is None or isinstance(device, int):
        return device
    if (place := torch.device(device)).type != "npu":
        raise RuntimeError(f"torch.npu: expected an NPU, and no {place} (simulated NPU)")
    return place.index
