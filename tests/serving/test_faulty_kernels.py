"""An engine on a card whose kernels are broken warns, and still gives the right tokens."""

import pytest

from tests.support import harness, metrics, offline
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts
from tests.support.server import serve_forked

LAYERS = ["npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_apply_rotary_pos_emb"]
ATB = ["_npu_reshape_and_cache", "_npu_paged_attention"]
ON_310P = [
    "_npu_flash_attention_v3",
    "_npu_flash_attention",
    "_npu_paged_attention_splitfuse_v2",
    "_npu_paged_attention_splitfuse",
]
PROMPTS = random_prompts([3, 129, 200], seed=0)


def test_a_310p_with_no_sound_kernel_serves_on_plain_torch(driver, checkpoint, tmp_path):
    broken = driver(
        "sim-310p",
        ASCEND_OVERLAY_SIM_MISSING_OPS=",".join(ON_310P[::2] + LAYERS[:1]),
        ASCEND_OVERLAY_SIM_WRONG_OPS=",".join(ON_310P[1::2] + LAYERS[1:] + ATB),
    )
    flags = "--skip-tokenizer-init", "--max-model-len=256", "--max-num-batched-tokens=160"
    flags += "--max-num-seqs=8", "--kv-cache-memory-bytes=4M"
    with serve_forked(broken, checkpoint("qwen3"), *flags, folder=tmp_path) as server:
        answers = [server.answer(prompt, 8) for prompt in PROMPTS]
        fallbacks = metrics.read("kernel_info", "role", "kernel", server=server, fallback="true")
        steps = metrics.read(metrics.STEPS, "mode", server=server, phase="decode")
        most = metrics.read("max_replayed_requests", "worker", server=server)
    roles = "write_cache decode prefill long_prefill chunked_prefill rotary swiglu"
    roles += " rms_norm add_rms_norm"
    assert {each.split()[0] for each in fallbacks} == set(roles.split())
    assert {"write_cache torch", "swiglu torch"} <= fallbacks.keys()
    assert (steps, most) == ({"eager": 3 * 7, "replayed": 0}, {"0": 0})
    assert_agrees(checkpoint("qwen3"), answers, exact=False)
    warnings = "".join(line for line in server.log().splitlines() if "WARNING" in line)
    for kernel in LAYERS + ATB + ON_310P:
        assert f"{kernel} raised" in warnings or f"{kernel} is off by" in warnings


@pytest.mark.parametrize(
    "setting",
    [
        "ASCEND_OVERLAY_SIM_WRONG_OPS",
        pytest.param("ASCEND_OVERLAY_SIM_MISSING_OPS", marks=pytest.mark.full),
    ],
)
def test_an_a2_without_atb_uses_canns_own_operators(driver, checkpoint, setting):
    options = {"max_model_len": 256, "max_num_batched_tokens": 160, "kv_cache_memory_bytes": 2**22}
    broken = driver("sim-a2", **{setting: ",".join(ATB)})
    with harness.load(broken, checkpoint("qwen3"), **options) as call:
        call(offline.in_worker, offline.take_counters)
        answers = call(offline.generate, PROMPTS, 8)
        launches = call(offline.in_worker, offline.take_counters)["kernels"]
    assert_agrees(checkpoint("qwen3"), answers, exact=False)
    assert launches.keys() >= {"npu_scatter_pa_kv_cache", "npu_fused_infer_attention_score"}
    assert launches.keys().isdisjoint(ATB)
