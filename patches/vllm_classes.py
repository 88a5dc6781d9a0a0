"""Names the vLLM classes whose members several patches rely on."""

ATTENTION = "vllm.model_executor.layers.attention.attention:Attention"
BLOCK = "vllm.v1.core.kv_cache_utils:KVCacheBlock"
BLOCK_POOL = "vllm.v1.core.block_pool:BlockPool"
COORDINATOR = "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator"
INPUT_BATCH = "vllm.v1.worker.cpu.input_batch:InputBatch"
KV_CACHE_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
LINEAR = "vllm.model_executor.layers.linear:LinearBase"
MODEL_RUNNER = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner"
MODEL_RUNNER_OUTPUT = "vllm.v1.outputs:ModelRunnerOutput"
REQUEST = "vllm.v1.request:Request"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
SINGLE_TYPE_MANAGER = "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager"
STATIC_FORWARD_CONTEXT = "vllm.config.compilation:CompilationConfig.static_forward_context"


def members(owner: str, *names: str) -> tuple[str, ...]:
    """Return the symbols of several members of one class, for a patch's `relies_on`."""
    return tuple(f"{owner}.{name}" for name in names)


# What the scheduler's side uses to evict blocks that hold wrong values, to have them zeroed, and to
# recompute the requests that read them.
BLOCK_INVALIDATION = (
    *members(SCHEDULER, "_preempt_request", "kv_cache_manager", "needs_kv_cache_zeroing"),
    *members(SCHEDULER, "running", "vllm_config"),
    *members(REQUEST, "drop_stale_output", "num_computed_tokens", "num_in_flight_tokens"),
    *members(REQUEST, "num_stale_output_tokens", "prefill_stats"),
    "vllm.v1.metrics.stats:PrefillStats.set",
    *members(KV_CACHE_MANAGER, "block_pool", "coordinator", "evict_blocks", "get_block_ids"),
    f"{COORDINATOR}.single_type_managers",
    *members(SINGLE_TYPE_MANAGER, "block_size", "new_block_ids"),
    f"{BLOCK_POOL}.blocks",
    f"{BLOCK}.ref_cnt",
)
