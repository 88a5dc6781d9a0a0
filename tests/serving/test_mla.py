"""MLA on the A2's own operators and in graphs. `test_families.py` has the common scenarios."""

import pytest
import torch
from safetensors.torch import load_file

from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import CHUNK, case, running
from tests.support import exports, harness, offline
from tests.support.deepseek import save_with_real_ranks
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error

OPTIONS = {"num_gpu_blocks_override": 7, "max_num_seqs": 4, "cudagraph_capture_sizes": [4]}
FUSED, PROLOG = "npu_fused_infer_attention_score", "npu_mla_prolog_v3"
SEPARATE = {"npu_kv_rmsnorm_rope_cache", "npu_interleave_rope"}
BY_HEAD = "npu_transpose_batchmatmul"
PIECES = {"npu_gather_pa_kv_cache", "npu_attention_update"}
SPARSE = {"npu_lightning_indexer", "npu_sparse_flash_attention"}
MLA_OPERATORS = {FUSED, f"{FUSED}_v2", PROLOG, BY_HEAD, *SEPARATE, *PIECES, *SPARSE}


def _operators(call):
    """Those that were launched, and those that were replayed."""
    counts = call(offline.in_worker, offline.take_counters)
    assert counts["format_conversions"] == 0
    return [MLA_OPERATORS & counts[kind].keys() for kind in ("launches", "replayed")]


def _set_piece_len(worker, length):
    from ascend_overlay.runner.attention import mla_kernels

    before, mla_kernels.PIECE_LEN = mla_kernels.PIECE_LEN, length
    return before


@pytest.fixture(scope="module", params=[case("deepseek-v3"), case("deepseek-v3.2", full=True)])
def llm(request, driver, tmp_path_factory):
    (name,) = request.param
    model = save_with_real_ranks(name, tmp_path_factory.mktemp("real-ranks"))
    # Padding changes the rounding, and so now and then which tokens an indexer selects.
    options = OPTIONS | ({"cudagraph_capture_sizes": [1, 2, 3]} if name == "deepseek-v3.2" else {})
    with running(driver("sim-a2"), "sim-a2", name, model, harness.load, **options) as llm:
        usual = llm.call(offline.in_worker, _set_piece_len, 128)
        yield llm
        llm.call(offline.in_worker, _set_piece_len, usual)


def test_each_operator_serves_its_part(llm):
    _operators(llm.call)
    llm.check(random_prompts([2, 127, 2 * CHUNK + 9], seed=1), 8)
    launched, replayed = _operators(llm.call)
    attention = {FUSED} if llm.name == "deepseek-v3" else SPARSE
    assert replayed == {PROLOG, BY_HEAD, *attention}
    assert launched == {BY_HEAD, *SEPARATE, *attention, *(PIECES if FUSED in attention else ())}


def test_replays_give_the_eager_tokens(llm):
    for step in _assert_replays_with_preemption(llm):
        assert step["replayed"][PROLOG] == 2
        assert step["graph_updates"] == 2 * (llm.name == "deepseek-v3")


def _assert_replays_with_preemption(llm):
    """The contexts fill the six blocks, and then outgrow them. An indexer selects 128 tokens."""
    before = llm.call(offline.preemptions)
    steps = assert_replays_like_eager_steps(llm, random_prompts([300, 250, 123], seed=5), 10)
    assert llm.call(offline.preemptions) >= before + 2  # both ways
    return steps


def test_the_matrices_are_held_once_and_can_be_saved_as_they_came(llm):
    stored = load_file(llm.model / "model.safetensors")
    layer = "model.layers.0.self_attn"
    held, saved = llm.call(offline.in_worker, _attention_weights, layer)
    down = [stored[f"{layer}.{part}.weight"] for part in ("q_a_proj", "kv_a_proj_with_mqa")]
    expected = [torch.cat(down), *(stored[f"{layer}.{x}_b_proj.weight"] for x in ("q", "kv"))]
    assert held == sum(x.nbytes for x in expected)
    assert saved == [_fingerprint(x) for x in expected]


def _fingerprint(matrix):
    return hash(tuple(matrix.view(torch.int16).flatten().tolist())), tuple(matrix.shape)


def _attention_weights(worker, layer):
    """The bytes on the card that the three layers or the prolog refer to, and what is saved."""
    from torch.utils._pytree import tree_leaves

    names = [f"{layer}.{part}" for part in ("fused_qkv_a_proj", "q_b_proj", "kv_b_proj")]
    model = worker.get_model()
    wrapper = model.get_submodule(f"{layer}.mla_attn")
    tensors = [model.get_submodule(name).weight for name in names]
    tensors += tree_leaves((wrapper._prolog[1], wrapper._up))
    tensors += [wrapper.mla_attn.W_UK_T, wrapper.mla_attn.W_UV]
    matrices = (x.untyped_storage() for x in tensors if torch.is_tensor(x) and x.dim() > 1)
    held = sum({x.data_ptr(): x.nbytes() for x in matrices}.values())
    saved = worker._weights.state_dict()
    return held, [_fingerprint(saved[f"{name}.weight"]) for name in names]


def test_no_prefill_waits_for_the_card_within_the_model(llm):
    llm.call(offline.in_worker, _count_waits)
    llm.check(random_prompts([3, CHUNK + 9], seed=2), 2)
    waits = llm.call(offline.in_worker, getattr, "waits_in_forward")
    assert len(waits) >= 2
    assert set(waits) == {0}


def _count_waits(worker):
    from ascend_overlay.simulator.counters import TALLY

    waits = worker.waits_in_forward = []
    model = worker.get_model()
    model.register_forward_pre_hook(lambda *_: waits.append(TALLY.synchronizations))
    model.register_forward_hook(lambda *_: waits.append(TALLY.synchronizations - waits.pop()))


@pytest.mark.parametrize(
    "name", ["deepseek-v3.2", pytest.param("deepseek-v3", marks=pytest.mark.full)]
)
def test_the_prolog_takes_int8_weights(driver, tmp_path, name):
    folder = save_with_real_ranks(name, tmp_path, int8=True)
    with harness.load(driver("sim-a2"), folder, max_model_len=256, **OPTIONS) as call:
        _operators(call)
        answers = call(offline.generate, random_prompts([2, 140], seed=3), 12)
        assert PROLOG in _operators(call)[1]
    assert end_to_end_error(folder, answers, False) < MEAN_LOGPROB_ERROR


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("deepseek-v3", {FUSED, f"{FUSED}_v2"}),  # its first layer's latents are floats
        ("deepseek-v3.2", {"npu_lightning_indexer"}),
    ],
)
def test_int8_latents_are_replayed(driver, export, name, attention):
    folder = export(name)
    with running(driver("sim-a2"), "sim-a2", name, folder, harness.load, **OPTIONS) as llm:
        answers = llm.call(offline.generate, random_prompts([2, 125, 200], seed=4), 8)
        steps = _assert_replays_with_preemption(llm)
    assert end_to_end_error(folder, answers, True) < MEAN_LOGPROB_ERROR
    assert MLA_OPERATORS & steps[-1]["replayed"].keys() - SEPARATE == {BY_HEAD, *attention}


def test_a_smoothed_norms_bias_is_not_lost_to_a_fused_operator(driver, tmp_path):
    source = save_with_real_ranks("deepseek-v3", tmp_path, int8=True)
    with exports.edited(source, folder := tmp_path / "smoothed") as found:
        for layer, norm, size in (0, "kv_a_layernorm", 512), (1, "q_a_layernorm", 1536):
            name = f"model.layers.{layer}.self_attn.{norm}.bias"
            exports.put(found, name, "FLOAT", torch.linspace(-1, 1, size).bfloat16())
    with harness.load(driver("sim-a2"), folder, max_model_len=256, **OPTIONS) as call:
        _operators(call)
        answers = call(offline.generate, random_prompts([2, 40], seed=6), 8)
        assert PROLOG not in _operators(call)[1]
    assert end_to_end_error(folder, answers, False) < MEAN_LOGPROB_ERROR
    assert end_to_end_error(source, answers, False) > MEAN_LOGPROB_ERROR


@pytest.mark.full
def test_a_model_whose_operators_before_attention_fail_is_still_replayed(driver, tmp_path):
    model = save_with_real_ranks("deepseek-v3", tmp_path)
    missing = ",".join([PROLOG, BY_HEAD, *sorted(SEPARATE | PIECES)])
    faulty = driver("sim-a2", ASCEND_OVERLAY_SIM_MISSING_OPS=missing)
    with running(faulty, "sim-a2", "deepseek-v3", model, harness.load, **OPTIONS) as llm:
        _operators(llm.call)
        llm.check(random_prompts([2, CHUNK + 9], seed=7), 8)
        assert _operators(llm.call) == [{FUSED}, {FUSED}]
