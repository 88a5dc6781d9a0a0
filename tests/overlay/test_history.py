"""`drift` and `check` on published wheels, against a history that was read from their source."""

from functools import cache

import pytest

from ascend_overlay.audit.callers import is_used
from ascend_overlay.audit.drift import trace
from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.version_gates.fingerprint import fingerprint
from ascend_overlay.version_gates.releases import open_release
from tests.overlay.test_check import affected, by_name, check

pytestmark = pytest.mark.full

MINORS = 23, 28, 29, 30, 31, 32, 33, 34, 35
MODELS = "vllm.model_executor.models.utils:"
UTILS = "vllm.v1.core.kv_cache_utils:"
PLANNING = "vllm.v1.core.kv_cache_planning:"
SPECS = "vllm.v1.kv_cache_interface:"
WORKER = "vllm.v1.worker.utils:"
COORDINATOR = "vllm.v1.core.kv_cache_coordinator:"
MANAGERS = "vllm.v1.core.single_type_kv_cache_manager:"
QUANTIZATION = "vllm.model_executor.layers.quantization.base_config:QuantizationConfig"

# Every release in which a symbol's signature or place changed.
SIGNATURES = {
    f"{QUANTIZATION}.get_cache_scale_mapper": [28],
    f"{MODELS}AutoWeightsLoader.__init__": [29],
    f"{MODELS}WeightsMapper": [28, 34, 35],
    f"{PLANNING}get_kv_cache_configs": [35],
    f"{PLANNING}get_kv_cache_groups": [35],
    f"{PLANNING}_get_packed_kv_cache_groups": [35],
    f"{PLANNING}get_kv_cache_config_from_groups": [35],
    f"{SPECS}KVCacheTensor": [28, 29, 30],
    f"{WORKER}allocate_kv_cache": [34],
    f"{WORKER}KVBlockZeroer.__init__": [28, 29, 30],
    f"{WORKER}bind_kv_cache": [30, 32, 34],
    f"{WORKER}bind_kv_cache_to_layers": [34],
    f"{COORDINATOR}get_kv_cache_coordinator": [28, 30, 33, 35],
    f"{COORDINATOR}HybridKVCacheCoordinator.__init__": [28, 30, 33, 35],
    f"{COORDINATOR}HybridKVCacheCoordinator.find_longest_cache_hit": [35],
    f"{MANAGERS}SingleTypeKVCacheManager.get_num_blocks_to_allocate": [28, 31],
    f"{MANAGERS}MambaManager.get_num_blocks_to_allocate": [28, 31],
}
# Symbols of which nothing but the body changed.
BODIES = {
    "vllm.model_executor.model_loader.weight_utils:maybe_remap_kv_scale_name": [],
    f"{UTILS}resolve_kv_cache_block_sizes": [28, 29, 30, 31, 32, 35],
    f"{WORKER}copy_kv_cache_blocks_inplace": [29, 34, 35],
}


@cache
def _release(minor):
    return ReleaseSymbols(open_release(f"0.{minor}.0"))


def _drift_into(minor, symbol):
    old = _release(MINORS[MINORS.index(minor) - 1])
    before = fingerprint(old, symbol)
    return before and trace(symbol, before, old, _release(minor))


def _changes(symbol, ignored):
    drifts = {minor: _drift_into(minor, symbol) for minor in MINORS[1:]}
    return {minor: d.kind for minor, d in drifts.items() if d and d.kind not in ignored}


@pytest.mark.parametrize("symbol", SIGNATURES)
def test_changes_of_signature(symbol):
    assert _changes(symbol, ["unchanged", "body"]) == dict.fromkeys(SIGNATURES[symbol], "signature")


@pytest.mark.parametrize("symbol", BODIES)
def test_changes_of_body(symbol):
    assert _changes(symbol, ["unchanged"]) == dict.fromkeys(BODIES[symbol], "body")


@pytest.mark.parametrize("moved", [symbol for symbol in SIGNATURES if PLANNING in symbol])
def test_moves(moved):
    drift = _drift_into(33, moved.replace(PLANNING, UTILS))
    assert (drift.kind, drift.now) == ("moved", moved)


@pytest.mark.parametrize(
    ("minor", "symbol", "successor"),
    [
        (29, f"{UTILS}group_and_unify_kv_cache_specs", f"{UTILS}_get_packed_kv_cache_groups"),
        (29, "vllm.v1.worker.gpu.attn_utils:_allocate_kv_cache", f"{WORKER}allocate_kv_cache"),
        (29, "vllm.v1.worker.gpu.attn_utils:_reshape_kv_cache", f"{WORKER}allocate_kv_cache"),
        # The V2 runner has the same name, and was there before.
        (34, "vllm.v1.worker.gpu_model_runner:GPUModelRunner", None),
        (35, f"{SPECS}FullAttentionSpec", None),
        (35, f"{SPECS}SlidingWindowSpec", None),
        (35, f"{SPECS}UniformTypeKVCacheSpecs", f"{SPECS}KVCacheGroup"),
        (35, f"{SPECS}KVCacheGroupSpec", f"{SPECS}KVCacheGroup"),
    ],
)
def test_removals(minor, symbol, successor):
    drift = _drift_into(minor, symbol)
    assert drift.kind == "removed"
    if successor:
        assert drift.successors[0] == successor


@pytest.mark.parametrize(("minor", "used"), [(33, True), (34, False), (35, False)])
def test_bind_kv_cache_loses_its_callers_though_layers_keep_the_name(minor, used):
    assert is_used(_release(minor), _release(minor).find(f"{WORKER}bind_kv_cache")) == used


def test_check_names_what_0_33_lacks():
    report = check("--vllm", "0.33.0")
    expected = {"host-ops": "removed", "split-kv-allocation": "signature", "split-kv-copy": "body"}
    assert affected(report).items() >= (expected | {"bind-tuples": "signature"}).items()
    assert not affected(report).keys() & {"no-cacheable-group", "window-admission"}
    assert by_name(report)["StandaloneCPUModelRunner"]["kind"] == "removed"


def test_check_names_what_0_29_lacks():
    report = check("--vllm", "0.29.0")
    # A patch gets the worst of its findings: this one's target takes other arguments too.
    expected = {"no-cacheable-group": "signature", "window-admission": "removed"}
    kinds = {name: finding["kind"] for name, finding in by_name(report).items()}
    assert kinds["SingleTypeKVCacheManager.get_num_blocks_to_allocate"] == "signature"
    assert kinds["SingleTypeKVCacheManager.max_admission_blocks_per_request"] == "removed"
    assert affected(report).items() >= (expected | {"bind-tuples": "removed"}).items()
    moved = by_name(report)["_check_enough_kv_cache_memory"]
    assert (moved["kind"], moved["now"]) == ("moved", f"{UTILS}_check_enough_kv_cache_memory")
    assert report["torch_npu"]["version"].startswith("2.13.0")
