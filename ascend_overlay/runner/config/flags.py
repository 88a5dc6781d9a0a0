"""Checks the engine's arguments before vLLM resolves them, for `vllm serve` and `plan` alike."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch

from ascend_overlay.blockers import Blocker, Blockers, Ignored, blockers_of, unsupported
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.selection import current_device
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.runner.config import validation
from ascend_overlay.runner.config.vllm_ascend import review_settings
from ascend_overlay.runner.lora.config import check_lora_flags
from ascend_overlay.settings import EXCHANGE
from ascend_overlay.weights import methods

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

# Fields of vLLM's EngineArgs that must be unset, at most 1, or one of the given values.
_SWITCHES = (
    "checkpoint_prepare_on_startup",
    "cpu_offload_gb",
    "ec_transfer_config",
    "enable_batch_sharded_sampling",
    "enable_cumem_allocator",
    "enable_dbo",
    "enable_elastic_ep",
    "enable_eplb",
    "enable_extensible_kv_cache",
    "enable_fault_tolerance",
    "enable_nccl_comm_suspend",
    "enable_return_routed_experts",
    "kv_offloading_size",
    "kv_sharing_fast_prefill",
    "offload_group_size",
    "quantization_config",
    "sleep_mode_offload_cudagraph",
    "use_replayssm",
    "video_pruning_rate",
    "weight_transfer_config",
)
_SIZES = (
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "ubatch_size",
)
_CHOICES = {
    "distributed_executor_backend": (None, "uni", "mp", "ray"),
    "kv_cache_dtype": ("auto",),
    "quantization": (None, *methods.FLAG_VALUES),
    "runner": validation.RUNNERS,
    "sleep_mode_backend": ("cumem",),  # the default, which the overlay's own way replaces
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_IS_ON_HOST = ContextVar("is_on_host", default=True)


@contextmanager
def away_from_host() -> Iterator[None]:
    """Skip the checks that only the serving host can pass. They alone open connections."""
    token = _IS_ON_HOST.set(False)
    try:
        yield
    finally:
        _IS_ON_HOST.reset(token)


def checked_config(
    arguments: "EngineArgs", resolve: Callable[["EngineArgs"], "VllmConfig"]
) -> "VllmConfig":
    """Return what `resolve` makes of the arguments, or refuse flags and model together."""
    found, ignored = review_flags(arguments, current_device())
    if not found:
        for each in ignored:
            logger.warning("%s", each.why)
        return resolve(arguments)
    try:
        resolve(_without_refused(arguments, found))
    except (OverlayError, ValueError) as error:
        found.extend(blockers_of(error, arguments.model))
    except Exception:  # which may follow from a flag that could not be taken out
        logger.debug("The model could not be checked.", exc_info=True)
    raise found.refusal() from None


def _without_refused(arguments: "EngineArgs", found: Blockers) -> "EngineArgs":
    """Return a copy in which each flag that a blocker is about has its default."""
    refused = {name for each in found for name in (each.what, *each.edits)}
    rest = copy.copy(arguments)
    for field in dataclasses.fields(rest):
        if _flag(field.name) in refused:
            make = field.default_factory
            setattr(rest, field.name, field.default if make is dataclasses.MISSING else make())
    return rest


def review_flags(arguments: "EngineArgs", device: Device) -> tuple[Blockers, list[Ignored]]:
    """Return what blocks the arguments and what is ignored, and adapt them to the overlay."""
    found = Blockers(_unsupported(arguments))
    if not isinstance(arguments.additional_config or {}, dict):
        flag = "--additional-config"
        found.append(Blocker(flag, f"{flag} is no JSON object.", "Give one, or leave it out."))
        arguments.additional_config = {}
    ignored = list(review_settings(arguments.additional_config or {}, os.environ))
    _check_for_device(arguments, device, found)
    if arguments.enable_lora:
        with found.about("--enable-lora"):
            check_lora_flags(arguments)
    for flag, warnings in {
        "--speculative-config": _review_speculation(arguments),
        "--all2all-backend": _review_exchange(arguments),
        "--kv-transfer-config": _review_connectors(arguments, device),
    }.items():
        with found.about(flag):
            ignored.extend(Ignored(flag, warning) for warning in warnings)
    if str(arguments.compilation_config.cudagraph_mode) == "NONE":
        arguments.enforce_eager = True  # the platform sets the mode itself from here on
    if arguments.async_scheduling is None and device.is_host:
        # The host has run a step when its launch returns, so tokens would only come a step later.
        arguments.async_scheduling = False
    return found, ignored


def _unsupported(arguments: "EngineArgs") -> Iterator[Blocker]:
    from vllm import envs

    yield from (unsupported(_flag(name)) for name in _SWITCHES if getattr(arguments, name))
    yield from (unsupported(_flag(name)) for name in _SIZES if getattr(arguments, name) > 1)
    for name, supported in _CHOICES.items():
        if (value := getattr(arguments, name)) not in supported:
            yield unsupported(_flag(name), value)
    # Not from the resolved config, where Gemma 4 has named one that the platform ignores.
    if arguments.attention_backend or arguments.attention_config.backend:
        edits = dict.fromkeys(["--attention-backend", "--attention-config.backend"])
        yield dataclasses.replace(unsupported("--attention-backend"), edits=edits)
    if arguments.load_format != "auto":  # saves importing the loaders
        from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

        if arguments.load_format.lower() not in _LOAD_FORMAT_TO_MODEL_LOADER:
            yield unsupported("--load-format", arguments.load_format)
    given = arguments.structured_outputs_config  # a Python caller may give a dict
    if (given if isinstance(given, dict) else vars(given)).get("backend") == "lm-format-enforcer":
        flag = "--structured-outputs-config"
        why = f"{flag} names lm-format-enforcer, which fails to import with this vLLM."
        yield Blocker(flag, why, "Name another backend, or none.", {f"{flag}.backend": None})
    if envs.VLLM_BATCH_INVARIANT:
        name = "VLLM_BATCH_INVARIANT"
        yield dataclasses.replace(unsupported(name), edits={name: "0"})


def _check_for_device(arguments: "EngineArgs", device: Device, found: Blockers) -> None:
    from vllm.config import ProfilerConfig

    from ascend_overlay.runner.profiler import check_profiler_config

    name = str(arguments.dtype).lower().removeprefix("torch.")
    if isinstance(dtype := getattr(torch, _DTYPE_ALIASES.get(name, name), None), torch.dtype):
        with found.about("--dtype", {"--dtype": None}):
            validation.check_dtype(dtype, device)
    if arguments.enable_expert_parallel and not device.has_expert_parallelism:
        flag = "--enable-expert-parallel"
        fix = "Start without it: --tensor-parallel-size alone splits every expert."
        found.append(Blocker(flag, f"The {device.name} cannot take {flag}.", fix, {flag: None}))
    given = arguments.profiler_config  # a Python caller may give a dict
    with found.about("--profiler-config", {"--profiler-config": None}):
        check_profiler_config(ProfilerConfig(**given) if isinstance(given, dict) else given, device)


def _review_speculation(arguments: "EngineArgs") -> Iterator[str]:
    if arguments.speculative_config or arguments.spec_method or arguments.spec_model:
        from ascend_overlay.runner.spec_decode.config import check_arguments

        yield from check_arguments(arguments)


def _review_exchange(arguments: "EngineArgs") -> Iterator[str]:
    if arguments.all2all_backend != (default := type(arguments).all2all_backend):
        yield (
            f"--all2all-backend {arguments.all2all_backend} is ignored, as the overlay exchanges "
            f"tokens itself. {EXCHANGE} chooses how."
        )
        arguments.all2all_backend = default


def _review_connectors(arguments: "EngineArgs", device: Device) -> Iterator[str]:
    if arguments.kv_transfer_config:
        from ascend_overlay.connectors.config import check_connectors

        yield from check_connectors(arguments, device, _IS_ON_HOST.get())


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"
