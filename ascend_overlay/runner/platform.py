"""Defines the platform that vLLM loads in every process.

It must import little of vLLM, which asks for it half-way through its own imports.
"""

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from ascend_overlay.devices.selection import current_device
from ascend_overlay.runner.config import defaults
from ascend_overlay.runner.fork_safety import stop_openmp_before_forks
from ascend_overlay.weights.methods import check_method

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Now, not in the worker: vLLM parses the device's name while it builds its configuration.
_device = current_device()
stop_openmp_before_forks()
# vLLM reads this before it shows the platform any model. The patch `platform-plugin` records it.
if not _device.has_latent_cache:
    os.environ["VLLM_MLA_DISABLE"] = "1"


class OverlayPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = _device.torch_type
    dispatch_key = _device.dispatch_key
    dist_backend = _device.collective_backend
    ray_device_key = _device.ray_resource
    device_control_env_var = _device.visibility_variable or Platform.device_control_env_var
    # vLLM picks each worker's card itself, which takes all of a host's cards being visible.
    ray_noset_device_env_vars = (f"RAY_EXPERIMENTAL_NOSET_{device_control_env_var}",)
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """Return what `--dtype auto` may give. `check_dtype` rules on any other."""
        return list(_device.auto_dtypes)

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """Import none, as the wheel's compiled kernels are for CUDA."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return _device.name

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        _device.seed(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return _device.memory().held

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_mla:
            return "ascend_overlay.runner.attention.mla.MLABackend"
        return "ascend_overlay.runner.attention.paged.PagedBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, *args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.attention.mla import NoopMLAImpl

        return NoopMLAImpl

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "ascend_overlay.runner.lora.punica.MaskedPunicaWrapper"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        return "ascend_overlay.runner.kv_cache_config.CachePlanner"

    @classmethod
    def current_device(cls) -> torch.device:
        return _device.torch_device

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """Prepare the worker's thread that waits for the outputs of asynchronous steps."""
        _device.enter_thread()

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        if _device.has_all_collectives:
            return super().get_device_communicator_cls()
        return "ascend_overlay.runner.distributed.communicator.GatheringCommunicator"

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> Any:
        return defaults.ir_op_priority()

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        check_method(quant)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        defaults.run_eagerly(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        defaults.configure(vllm_config, _device)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Do nothing: `configure` has settled it, where a refusal still comes early."""
