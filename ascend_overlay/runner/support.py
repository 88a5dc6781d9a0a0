"""Refuses, by name, the models and flags that the overlay cannot serve correctly yet."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def check_model(name: str, hf_config: Any) -> None:
    architectures = hf_config.architectures or [hf_config.model_type]
    if not set(architectures) <= set(ARCHITECTURES):
        raise OverlayError(
            f"{name} is a {', '.join(architectures)}, which is not supported yet. "
            f"Serve one of these: {', '.join(ARCHITECTURES)}."
        )
    if quantization := getattr(hf_config, "quantization_config", None):
        refuse_quantization(quantization.get("quant_method", "of an unnamed method"))
    if (Path(name) / "quant_model_description.json").is_file():
        refuse_quantization("ModelSlim")


def check_dtype(dtype: torch.dtype, device: Device) -> None:
    if dtype not in device.dtypes:
        usable = " or ".join(_short(each) for each in device.dtypes)
        raise OverlayError(
            f"The {device.name} cannot compute in {_short(dtype)}. Leave --dtype out, or use "
            f"{usable}; the checkpoint is converted as it loads."
        )


def refuse_quantization(method: str) -> NoReturn:
    raise OverlayError(
        f"Quantization ({method}) is not supported yet. Serve an unquantized checkpoint, without "
        "--quantization."
    )


def check_configuration(config: "VllmConfig", device: Device) -> None:
    model = config.model_config
    check_model(model.model, model.hf_config)
    check_dtype(model.dtype, device)
    check_dtype(model.head_dtype, device)
    if (window := model.get_sliding_window()) is not None:
        raise OverlayError(
            f"Sliding-window attention ({window} tokens) is not supported yet. Add "
            "--disable-sliding-window, which limits the context to the window."
        )
    if flags := list(_unsupported_flags(config)):
        raise OverlayError(f"Not supported yet: {', '.join(flags)}. Start without.")


def _unsupported_flags(config: "VllmConfig") -> Iterator[str]:
    from vllm import envs

    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    in_use = {
        "--tensor-parallel-size": parallel.tensor_parallel_size > 1,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--distributed-executor-backend ray": parallel.use_ray,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
        f"--runner {model.runner_type}": model.runner_type != "generate",
        "--enable-sleep-mode": model.enable_sleep_mode,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--logits-processors": model.logits_processors,
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype
        not in ("auto", _short(model.dtype)),
        "--kv-offloading-size": cache.kv_offloading_size,
        "--kv-transfer-config": config.kv_transfer_config,
        "--ec-transfer-config": config.ec_transfer_config,
        "--weight-transfer-config": config.weight_transfer_config,
        "--enable-lora": config.lora_config,
        "--speculative-config": config.speculative_config,
        "--attention-backend": config.attention_config.backend,
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    return (flag for flag, used in in_use.items() if used)


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
