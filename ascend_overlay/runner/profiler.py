"""Serves `--profiler-config` with the device's profiler, as torch's cannot record an NPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.config import ProfilerConfig
from vllm.profiler.wrapper import WorkerProfiler

from ascend_overlay.devices.interface import Device, ProfileSettings
from ascend_overlay.errors import OverlayError

# As torch_profiler_activities names them.
_HOST = "CPU"
_DEVICE = "PrivateUse1"


def check_profiler_config(config: ProfilerConfig, device: Device) -> None:
    """Raise a start-up error for profiler settings that the device cannot honour."""
    if config.profiler not in (None, "torch"):
        raise OverlayError(
            f"--profiler-config: the profiler {config.profiler!r} is for NVIDIA cards. Use 'torch'."
        )
    usable = [_HOST] if device.is_host else [_HOST, _DEVICE]
    if others := [each for each in config.torch_profiler_activities or () if each not in usable]:
        raise OverlayError(
            f"--profiler-config: the {device.name} cannot record {' or '.join(others)}. Leave "
            f"torch_profiler_activities out; it takes {' and '.join(usable)}."
        )
    if not device.is_host and "://" in config.torch_profiler_dir:
        raise OverlayError(
            f"--profiler-config: torch_npu cannot write to {config.torch_profiler_dir}. Give a "
            "local folder as torch_profiler_dir."
        )


class DeviceProfiler(WorkerProfiler):
    """Runs a new session for each `/start_profile`. vLLM's base class delays and limits it."""

    def __init__(self, config: ProfilerConfig, device: Device) -> None:
        super().__init__(config)
        self._config = config
        self._device = device
        self._activities = config.torch_profiler_activities or [_HOST, _DEVICE]
        self._name = "worker"
        self._overrides: dict[str, Any] = {}

    def set_output_name(self, worker_name: str) -> None:
        self._name = worker_name

    def set_profiler_kwargs(self, profiler_kwargs: dict[str, Any] | None) -> None:
        self._overrides = profiler_kwargs or {}

    def annotate_context_manager(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name) if _HOST in self._activities else nullcontext()

    def _start(self) -> None:
        config = self._config
        schedule = config.wait_iterations, config.warmup_iterations, config.active_iterations
        self._steps = 0
        self._first_recorded_step = config.wait_iterations + config.warmup_iterations
        options = {
            "record_shapes": config.torch_profiler_record_shapes,
            "profile_memory": config.torch_profiler_with_memory,
            "with_stack": config.torch_profiler_with_stack,
            "with_flops": config.torch_profiler_with_flops,
        }
        settings = ProfileSettings(
            folder=config.torch_profiler_dir,
            name=self._name,
            records_host=_HOST in self._activities,
            records_device=_DEVICE in self._activities,
            schedule=schedule if self._first_recorded_step else None,
            options=options | self._overrides,
        )
        self._profile = self._device.profile(settings)
        self._profile.start()

    def _profiler_step(self) -> bool:
        """Advances the schedule, and tells whether the step counts towards `max_iterations`."""
        self._profile.step()
        self._steps += 1
        return self._steps >= self._first_recorded_step

    def _stop(self) -> None:
        self._profile.stop()
