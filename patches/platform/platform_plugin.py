import os
import subprocess
import sys
from typing import Any

from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.patches.vllm_classes import (
    ATTENTION,
    INPUT_BATCH,
    LINEAR,
    STATIC_FORWARD_CONTEXT,
    members,
)
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState
from ascend_overlay.settings import DEVICE

_GROUP = "vllm.platform_plugins"


def platform_class() -> str:
    # vLLM only logs what a plugin raises, so all that can fail waits for the class's import.
    return "ascend_overlay.runner.platform.OverlayPlatform"


def _register(load_plugins_by_group: Any) -> None:
    from ascend_overlay.patching.entry_points import offer_entry_point

    offer_entry_point(_GROUP, PLUGIN_NAME, f"{__name__}:platform_class")


def _probe() -> Evidence:
    # A new process, as vLLM chooses its platform once, and the simulator changes torch for good.
    code = (
        "from ascend_overlay.patching.early import prepare; prepare(); "
        "from ascend_overlay.devices.selection import current_device; current_device(); "
        "from vllm.platforms import current_platform as p; print(); "
        "print(type(p).__name__, p.device_type)"
    )
    environment = os.environ | {DEVICE: "sim-310p"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    platform, _, device_type = output.splitlines()[-1].partition(" ")
    return Evidence(device_type != "npu", f"with a simulated NPU, vLLM chooses {platform}")


PATCH = Patch(
    id="platform-plugin",
    family=Family.PLATFORM,
    kind=Kind.REGISTER,
    targets={f"vllm.plugins:load_plugins_by_group[{PLUGIN_NAME}]": _register},
    versions=">=0.34.0",
    reason=(
        "Without it vLLM stops with 'Failed to infer device type' on an Ascend host. The platform "
        "brings the worker, the model runner and attention with it. On a device without MLA "
        "kernels, loading it also sets vLLM's switch `VLLM_MLA_DISABLE=1`."
    ),
    remove_when="vLLM ships a platform for Ascend NPUs.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "vLLM takes further hardware as plugins."),
    probe=_probe,
    # The platform brings the worker and the runner, so these are what they use.
    relies_on=(
        "vllm.platforms:_current_platform",
        STATIC_FORWARD_CONTEXT,
        # These two read VLLM_MLA_DISABLE.
        "vllm.config.model:ModelConfig.use_mla",
        "vllm.transformers_utils.model_arch_config_convertor:"
        "ModelArchConfigConvertorBase.get_head_size",
        "vllm.v1.worker.cpu.standalone_model_runner:ExecuteModelState",
        "vllm.v1.worker.utils:AttentionGroup.get_metadata_builder",
        "vllm.v1.worker.cpu.utils:CPUKVBlockZeroer.zero_block_ids",
        *members("vllm.v1.kv_cache_interface:KVCacheConfig", "kv_cache_groups", "num_blocks"),
        *members(ATTENTION, "impl", "kv_cache", "num_kv_heads"),
        *members(
            "vllm.v1.attention.backend:CommonAttentionMetadata",
            "block_table_tensor",
            "causal",
            "query_start_loc",
            "seq_lens",
            "slot_mapping",
        ),
        *members(
            "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1",
            "has_connector_metadata",
            "save_kv_layer",
            "wait_for_layer_load",
        ),
        *members(
            "vllm.v1.worker.cpu.block_table:CPUBlockTables",
            "block_sizes",
            "compute_slot_mappings",
            "gather_block_tables",
            "num_blocks_np",
        ),
        *members("vllm.v1.worker.cpu.states:CPURequestState", "num_computed_tokens", "prefill_len"),
        *members(
            "vllm.v1.worker.cpu.sampler:CPUSampler",
            "add_request",
            "compute_nans",
            "logprobs_mode",
            "needs_logits_processing",
            "penalties_state",
            "req_states",
            "return_sampling_mask",
            "sampling_states",
            "trace_replay_state",
            "use_fp64_gumbel",
        ),
        *members(
            "vllm.v1.worker.cpu.sampler:CPUSamplingStates",
            "add_request",
            "min_p_np",
            "num_logprobs",
            "seeds_np",
            "temperature_np",
            "top_k_np",
            "top_p_np",
            "vocab_size",
        ),
        INPUT_BATCH,
        f"{LINEAR}.quant_method",
        *members("vllm.forward_context:ForwardContext", "attn_metadata", "batch_descriptor"),
    ),
)
