"""Implements what all Ascend chips share: opening a card, its memory and its profiler."""

import os
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch_npu

from ascend_overlay.blockers import Blocker, Refusal
from ascend_overlay.devices.interface import Device, Event, Memory, Profile, ProfileSettings
from ascend_overlay.devices.npu.allocator import prefer_expandable_segments
from ascend_overlay.devices.npu.detection import chip_of
from ascend_overlay.devices.shapes import AttentionShape
from ascend_overlay.errors import OverlayError

NZ = 29  # torch_npu's number for the tiled format FRACTAL_NZ
TILE = 16  # the side of an NZ tile of float16


def to_nz(tensor: torch.Tensor) -> torch.Tensor:
    return torch_npu.npu_format_cast(tensor, NZ)


def nz_matrix(weight: torch.Tensor) -> torch.Tensor:
    return weight if 1 in weight.shape else to_nz(weight)  # NZ takes no side of 1


class Npu(Device):
    """Runs work on an Ascend card, through torch_npu."""

    torch_type = "npu"
    dispatch_key = "PrivateUse1"
    # CANN's operators take workspace that depends on their shapes, and the allocator fragments.
    # The figure is a judgement: no card has been measured.
    default_cache_limit = None
    collective_backend = "hccl"
    ray_resource = "NPU"
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"

    chip: str  # a key of detection.CHIPS
    max_head_size = 256

    @abstractmethod
    def block_sizes(self, head_size: int) -> range:
        """Return the block sizes that the chip's attention takes."""

    def check_attention(self, shape: AttentionShape) -> None:
        if shape.head_size % TILE or shape.head_size > self.max_head_size:
            raise OverlayError(
                f"The model's head size is {shape.head_size}, and the {self.name} takes multiples "
                f"of {TILE} up to {self.max_head_size}. Serve another model, or this one with "
                "ASCEND_OVERLAY_DEVICE=cpu."
            )
        self.check_block_size(shape.block_size, shape.head_size)

    def check_block_size(self, block_size: int, head_size: int | None = None) -> None:
        """Refuse a block size that this head size cannot have or, with None, that none can."""
        if block_size not in (sizes := self.block_sizes(head_size or TILE)):
            flag, where = "--block-size", f" at head size {head_size}" if head_size else ""
            why = f"The {self.name} cannot take {flag} {block_size}{where}."
            fix = f"Leave the flag out; it takes multiples of {sizes.step} up to {sizes[-1]}."
            raise Refusal.of(Blocker(flag, why, fix, {flag: None}))

    def open(self, index: int) -> None:
        prefer_expandable_segments()
        if index >= (count := torch_npu.npu.device_count()):
            raise OverlayError(
                f"A worker needs card {index}, and torch_npu sees {count}. Check `npu-smi info` "
                f"and {self.visibility_variable}, or lower the parallel sizes."
            )
        self.torch_device = torch.device("npu", index)
        torch_npu.npu.set_device(self.torch_device)
        name = torch_npu.npu.get_device_name(index)
        if chip_of(torch_npu.npu.get_soc_version(), name) != self.chip:
            raise OverlayError(
                f"Card {index} is an {name}, and the server was set up for an {self.name}. Give "
                f"it cards of one kind, with {self.visibility_variable}."
            )
        torch_npu.npu.set_compile_mode(jit_compile=False)
        # Kept, as a CUDA build of torch looks for GPUs whenever torch_npu makes a Stream object.
        self._model_stream = torch_npu.npu.current_stream(self.torch_device)
        self._free_when_opened: int = torch_npu.npu.mem_get_info()[0]

    def seed(self, seed: int) -> None:
        torch_npu.npu.manual_seed_all(seed)

    def synchronize(self) -> None:
        torch_npu.npu.synchronize()

    def enter_thread(self) -> None:
        torch_npu.npu.set_device(self.torch_device)  # every thread starts on the default stream

    def record_event(self) -> Event:
        return torch_npu.npu.current_stream(self.torch_device).record_event()

    def record_model_event(self) -> Event:
        return self._model_stream.record_event()

    def new_stream(self) -> Callable[[], AbstractContextManager[object]]:
        return partial(torch_npu.npu.stream, torch_npu.npu.Stream(self.torch_device))

    def release_memory(self) -> None:
        torch_npu.npu.synchronize()
        torch_npu.npu.empty_cache()

    def memory(self) -> Memory:
        self.release_memory()
        free, total = torch_npu.npu.mem_get_info()
        reserved = torch_npu.npu.memory_reserved()
        # The drop in free memory also counts what CANN took behind torch's back.
        held = max(self._free_when_opened - free, reserved)
        return Memory(total, free, held, transient=torch_npu.npu.max_memory_reserved() - reserved)

    def reset_peak_memory(self) -> None:
        torch_npu.npu.reset_peak_memory_stats()

    def profile(self, settings: ProfileSettings) -> Profile:
        # torch_npu refuses a symbolic link. Its analysis would stall the engine, and cannot run in
        # a daemon process such as vLLM's workers, so it is left to the user.
        handler = torch_npu.profiler.tensorboard_trace_handler(
            os.path.realpath(settings.folder), worker_name=settings.name, analyse_flag=False
        )
        if handler is None:  # it has printed why, and would record to a folder that it deletes
            raise OverlayError(f"torch_npu cannot write traces to {settings.folder}.")
        activities = [torch_npu.profiler.ProfilerActivity.CPU] * settings.records_host
        activities += [torch_npu.profiler.ProfilerActivity.NPU] * settings.records_device
        schedule = None
        if settings.schedule:
            wait, warmup, active = settings.schedule
            schedule = torch_npu.profiler.schedule(
                wait=wait, warmup=warmup, active=active, repeat=1
            )
        return torch_npu.profiler.profile(
            activities=activities, schedule=schedule, on_trace_ready=handler, **settings.options
        )
