"""Says what becomes of each setting of vllm-ascend: `--additional-config` keys, and variables."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from ascend_overlay.blockers import Ignored
from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.errors import nearest
from ascend_overlay.settings import BIND_CORES, EXCHANGE

_FLAG, _PREFIX = "--additional-config", "VLLM_ASCEND_"
_OTHER_VARIABLES = ("DYNAMIC_EPLB", "MSMONITOR_USE_DAEMON")
# Each key in these is a feature of its own.
_GROUPS = ("scheduler_config", "rl_config")


class Status(StrEnum):
    ANYWAY = "done anyway"
    OTHERWISE = "done otherwise"
    LACKING = "lacking"
    UNKNOWN = "unknown"


class Feature(NamedTuple):
    names: str  # its keys and variables, separated by spaces
    status: Status
    reason: str  # completes "it is ignored, as ..."
    fix: str = "Leave it out."


FEATURES = (
    Feature(
        "enable_cpu_binding",
        Status.ANYWAY,
        "workers are bound to their card's cores by default",
        f"Leave it out. {BIND_CORES}=0 leaves them unbound.",
    ),
    Feature(
        "enable_mlapo VLLM_ASCEND_ENABLE_MLAPO",
        Status.ANYWAY,
        "MLA's preprocessing is fused wherever the chip's operator takes the model",
    ),
    Feature(
        "VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE",
        Status.ANYWAY,
        "top-k and top-p take the chip's operator where it has one",
    ),
    Feature(
        "enable_shared_expert_dp",
        Status.OTHERWISE,
        "shared experts stay with each engine, and are split as vLLM splits them",
    ),
    Feature(
        "weight_nz_mode enable_weight_nz_layout enable_kv_nz VLLM_ASCEND_ENABLE_NZ",
        Status.OTHERWISE,
        "each kernel chooses the layout of its weights and cache",
    ),
    Feature(
        "ascend_compilation_config ascend_fusion_config torchair_graph_config xlite_graph_config "
        "enable_npugraph_ex enable_static_kernel fuse_muls_add",
        Status.OTHERWISE,
        "no model is compiled: decode steps are replayed as graphs, and layers call fused "
        "operators themselves",
    ),
    Feature(
        "pa_shape_list",
        Status.OTHERWISE,
        "attention's kernels are chosen by a trial at start-up",
    ),
    Feature(
        "enable_fused_mc2 enable_prefill_mc2 enable_mc2_hierarchy_comm mega_moe_max_tokens "
        "VLLM_ASCEND_ENABLE_FUSED_MC2",
        Status.OTHERWISE,
        "tokens reach their experts by dispatch, all-to-all or all-gather, apart from the matmuls",
        f"Leave it out. {EXCHANGE} chooses among those.",
    ),
    Feature(
        "enable_flashcomm1 VLLM_ASCEND_ENABLE_FLASHCOMM1 VLLM_ASCEND_ENABLE_FLASHCOMM",
        Status.OTHERWISE,
        "tokens are split among tensor-parallel workers only around experts",
    ),
    Feature(
        "ascend_scheduler_config",
        Status.OTHERWISE,
        "vLLM's own scheduler runs",
        "Leave it out, and use vLLM's scheduling flags.",
    ),
    Feature(
        "recompute_scheduler_enable",
        Status.OTHERWISE,
        "a decoder computes a preempted request again itself, and does not hand it back",
    ),
    Feature(
        "enable_transpose_kv_cache_by_block VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK",
        Status.OTHERWISE,
        "the connectors divide blocks among the workers as they move them",
    ),
    Feature(
        "rl_config.enabled rl_config.sleep_mode_extra_cleanup enable_sleep_mode_extra_cleanup "
        "refresh",
        Status.OTHERWISE,
        "sleep and new weights need no setting of their own",
        "Leave it out. VLLM_SERVER_DEV_MODE=1 gives a server their routes.",
    ),
    Feature(
        "eplb_config dynamic_eplb expert_map_path expert_heat_collection_interval gate_eplb "
        "algorithm_execution_interval num_iterations_eplb_update num_wait_worker_iterations "
        "init_redundancy_expert DYNAMIC_EPLB",
        Status.LACKING,
        "experts are neither moved nor copied to balance their load",
    ),
    Feature(
        "enable_balance_scheduling dyntra_lb_config VLLM_ASCEND_BALANCE_SCHEDULING",
        Status.LACKING,
        "each data-parallel engine admits requests without regard to the others",
    ),
    Feature(
        "profiling_chunk_config short_request_first_config batch_job_sched_config",
        Status.LACKING,
        "vLLM's scheduler alone orders requests and sizes their chunks",
    ),
    Feature(
        "multistream_overlap_shared_expert enable_multistream_moe multistream_dsv4_dsa_overlap",
        Status.LACKING,
        "a model's layers run on one stream",
    ),
    Feature(
        "weight_prefetch_config VLLM_ASCEND_ENABLE_PREFETCH_MLP",
        Status.LACKING,
        "no weights are prefetched",
    ),
    Feature(
        "finegrained_tp_config lmhead_tensor_parallel_size",
        Status.LACKING,
        "every layer is split by --tensor-parallel-size, so these layers may take more memory",
    ),
    Feature("enable_dsa_cp", Status.LACKING, "sparse attention is split by heads, not by tokens"),
    Feature("enable_reduce_sample", Status.LACKING, "the logits are gathered before sampling"),
    Feature("dynamic_spec_config", Status.LACKING, "every draft token is verified"),
    Feature("c8_enable_reshape_optim", Status.LACKING, "the indexer's keys are not in int8"),
    Feature(
        "dump_config dump_config_path msmonitor_use_daemon MSMONITOR_USE_DAEMON",
        Status.LACKING,
        "neither msprobe nor msMonitor is started",
    ),
    Feature(
        "enable_sparse_li_c8 enable_sparse_sfa_c8",
        Status.LACKING,
        "that cache stays in 16 bits, so it takes about twice the memory, and answers may differ "
        "from those of the rounded one",
    ),
    Feature(
        "rejection_sampler_config",
        Status.LACKING,
        "drafts are verified only by the exact rule",
    ),
    Feature(
        "rl_config.enable_batch_invariant rl_config.enable_training_consistency",
        Status.LACKING,
        "no kernel is batch invariant: results may differ between batches, and from a trainer's",
    ),
)
_BY_NAME = {name: feature for feature in FEATURES for name in feature.names.split()}


def review_settings(
    additional_config: Mapping[str, object], environ: Mapping[str, str]
) -> Iterator[Ignored]:
    """Yield what becomes of each key, and of each of vllm-ascend's variables that is set."""
    for path in _keys(additional_config):
        yield _ignored(f"{_FLAG}: {path}", path.removeprefix("scheduler_config."))
    for name in sorted(environ):
        if name.startswith(_PREFIX) or name in _OTHER_VARIABLES:
            yield _ignored(name, name)


def _keys(config: Mapping[str, object]) -> Iterator[str]:
    for key, value in config.items():
        if key in _GROUPS and isinstance(value, Mapping):
            yield from (f"{key}.{name}" for name in value)
        elif key != PLUGIN_NAME:
            yield key


def _ignored(what: str, name: str) -> Ignored:
    if feature := _BY_NAME.get(name):
        return Ignored(
            what, f"{what} is ignored, as {feature.reason}.", feature.fix, feature.status
        )
    why = (
        f"{what} is ignored, as the overlay has no such setting, and knows of none in vllm-ascend."
    )
    return Ignored(what, why, f"Leave it out.{nearest(name, _BY_NAME, 0.9)}", Status.UNKNOWN)
