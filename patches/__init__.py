"""Lists the patches: one folder a family, and one file a patch, which defines `PATCH`.

Loading a patch's file must import neither torch nor vLLM. Its functions do that when called.
"""

# Armed when torch is imported, which may be before vLLM is, or without it.
EARLY = (
    "platform.torch_npu_autoload",
    "platform.torch_npu_allocator_keys",
    "platform.transformers_npu_check",
)

INDEX = (
    "platform.platform_plugin",
    *EARLY,
    "platform.no_triton",
    "platform.host_empty_cache",
    "platform.early_refusals",
    "platform.startup_refusals",
    "platform.request_limits",
    "platform.spawn_after_npu",
    "platform.ray_on_host",
    "platform.ray_visible_cards",
    "platform.live_metrics",
    "runner_310p.host_ops",
    "runner_310p.non_finite_logits",
    "runner_310p.norm_kernels",
    "runner_310p.residual_fusion",
    "runner_310p.swiglu_kernel",
    "runner_310p.rotary_kernel",
    "runner_310p.rotary_layer",
    "runner_310p.transformers_rotary",
    "runner_310p.expert_kernels",
    "runner_310p.latent_kernels",
    "runner_310p.delta_kernels",
    "runner_310p.mamba_kernels",
    "runner_310p.vision_kernels",
    "weight_remapping.modelslim_detection",
    "weight_remapping.modelslim_quantization",
    "weight_remapping.modelslim_loader",
    "kv_cache_utils.split_kv_allocation",
    "kv_cache_utils.split_kv_copy",
    "kv_cache_utils.split_kv_zeroing",
    "kv_cache_utils.recurrent_state_carry",
    "bind_kv_cache.bind_tuples",
    "kv_cache_coordinator.no_cacheable_group",
    "kv_cache_coordinator.window_admission",
    "kv_cache_coordinator.loaded_state_block",
    "connectors.pull_connector",
    "connectors.layerwise_connector",
    "connectors.pool_connector",
    "connectors.transfer_params_check",
    "connectors.transfer_errors",
    "connectors.failed_load_recovery",
    "connectors.state_checkpoints",
)
