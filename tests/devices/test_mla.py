"""Every candidate of MLA's operators on random batches, their memory, and the cache's order."""

from functools import partial

import numpy as np
import pytest
import torch

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.devices.mla import MLAInputs, PrologShape, UpProjections
from ascend_overlay.devices.mla_cache import CacheOrder, Slots
from ascend_overlay.devices.native import mla as native_mla
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.ops.attention import compare_packed
from ascend_overlay.devices.ops.mla import compare_mla, compare_prefill, compare_selection
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import AttentionShape, IndexerShape, MLAShape, RowShape
from ascend_overlay.devices.verification.confirm import KernelResolver, largest_error
from ascend_overlay.simulator import counters
from tests.devices.shapes import OPS, candidates

DENSE = MLAShape(torch.bfloat16, num_heads=2, rank=512, rope_size=64, nope_size=128, block_size=128)
INT8, SPARSE = DENSE._replace(int8_cache=True), DENSE._replace(top_k=48)
INDEXER = IndexerShape(torch.bfloat16, num_heads=8, head_size=128, top_k=48, block_size=128)
PROLOG = PrologShape(DENSE, hidden_size=1024, query_rank=1536, int8=False)
FUSED = "npu_fused_infer_attention_score"


def _assert_all_agree(device, role, shape, compare=None, *args):
    for candidate in candidates(device, role, shape):
        run = compare or OPS[role].trial
        outcome = run(Samples(device, shape.dtype), shape, candidate.kernel, *args)
        assert largest_error(outcome) <= OPS[role].tolerance(shape), (role, candidate.name)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["cpu", "a2"])
def test_attention_on_random_batches(request, monkeypatch, name, seed):
    monkeypatch.setattr(native_mla, "_MAX_GATHERED", 2 * SPARSE.top_k)  # two tokens at a time
    device, random = request.getfixturevalue(name), np.random.default_rng(seed)
    contexts = (2 ** random.uniform(0, 9.3, random.integers(2, 7))).astype(int)
    queries = random.integers(1, contexts.clip(max=150) + 1).tolist()
    few, ones, contexts = [min(x, 20) for x in queries], [1] * len(queries), contexts.tolist()
    sizes = {"dtype": device.dtypes[0], "num_heads": 1 + seed}  # 3 must be padded
    dense, int8, sparse = (x._replace(**sizes) for x in (DENSE, INT8, SPARSE))
    indexer = INDEXER._replace(dtype=dense.dtype)
    sparse_int8, piece_len = sparse._replace(int8_cache=True), 128 * (1 + seed % 2)
    for case in (
        ("latent_decode", dense, compare_mla, ones, contexts),
        ("int8_latent_decode", int8, compare_mla, ones, contexts),
        ("int8_latent_decode", sparse_int8, compare_mla, ones, contexts),
        ("latent_prefill", dense, compare_prefill, queries, contexts, piece_len),
        ("latent_prefill", int8, compare_prefill, queries, contexts, piece_len),
        ("expanded_prefill", dense.expanded, partial(compare_packed, causal=True), contexts),
        ("sparse_attention", sparse, compare_mla, few, contexts),
        ("int8_latent_attention", sparse_int8, compare_mla, few, contexts),
        ("select_tokens", indexer, compare_selection, few, contexts),
    ):
        _assert_all_agree(device, *case)


@pytest.mark.parametrize(
    ("queries", "contexts"),
    [([128], [256]), ([129], [257]), ([300], [300]), ([300], [429]), ([2, 5, 1], [64, 64, 2400])],
)
def test_pieces_at_block_boundaries_and_more_than_one_merge_takes(a2, queries, contexts):
    _assert_all_agree(a2, "latent_prefill", DENSE, compare_prefill, queries, contexts, 128)


@pytest.mark.parametrize("shape", [DENSE, INT8])
def test_a_prefills_memory_does_not_grow_with_its_context(a2, shape):
    zeros = partial(torch.zeros, dtype=shape.dtype, device="npu")
    cache = CacheOrder.of(a2, shape).view([a2.allocate_blocks(1, page) for page in shape.pages])
    scales = QuantParams(*torch.ones(2, 1).npu()) if shape.int8_cache else None
    inputs = MLAInputs(zeros(16, 2, 128), zeros(16, 2, 64), cache, 1.0, latent_scale=scales)
    up = UpProjections(zeros(2, 128, 512), zeros(2, 512, 128))

    def peak(kernel, context):
        table = np.zeros((1, context // 128), np.int32)
        counters.reset()
        before = counters.snapshot()["memory_allocated"]
        kernel(Batch(np.array([16]), np.array([context]), table, 128), 512)(inputs, up)
        return counters.snapshot()["peak_memory"] - before

    *own, plain = (each.kernel for each in candidates(a2, "latent_prefill", shape))
    assert own
    for kernel in own:
        peak(kernel, 128)  # which makes the fixed mask
        assert peak(kernel, 8192) < 1.02 * peak(kernel, 2048)  # the block ids are all that grows
    assert peak(plain, 8192) > 3 * peak(plain, 2048)


def test_a_product_by_head_at_the_most_heads(a2):
    _assert_all_agree(a2, "latent_projection", DENSE._replace(num_heads=128))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("mla", [DENSE, SPARSE])
def test_prologs(a2, mla, int8):
    shape = PROLOG._replace(mla=mla, int8=int8)
    assert len(candidates(a2, "latent_prolog", shape)) == 2
    _assert_all_agree(a2, "latent_prolog", shape)


@pytest.mark.parametrize(
    "shape",
    [
        PROLOG._replace(hidden_size=2560),
        PROLOG._replace(query_rank=768),
        PROLOG._replace(mla=DENSE._replace(num_heads=40)),
        PROLOG._replace(mla=DENSE._replace(dtype=torch.float16)),
    ],
)
def test_no_prolog_is_offered_beyond_its_contract(a2, shape):
    assert not a2.uses(OPS["latent_prolog"], shape)


@pytest.mark.parametrize("fault", ["missing_ops", "wrong_ops"])
@pytest.mark.parametrize(
    ("operator", "role", "shape", "successor"),
    [
        (f"{FUSED}_v2", "int8_latent_decode", INT8, "torch"),
        ("npu_gather_pa_kv_cache", "latent_prefill", DENSE, "npu_attention_update"),
        ("npu_attention_update", "latent_prefill", DENSE, "torch"),
        ("npu_transpose_batchmatmul", "latent_projection", DENSE, "torch"),
        ("npu_interleave_rope", "latent_rotary", DENSE, "torch"),
        ("npu_kv_rmsnorm_rope_cache", "latent_write", DENSE, "torch"),
        ("npu_mla_prolog_v3", "latent_prolog", PROLOG, "torch"),
        ("npu_lightning_indexer", "select_tokens", INDEXER, "torch"),
        ("npu_sparse_flash_attention", "sparse_attention", SPARSE, "torch"),
        (FUSED, "compressed_decode", AttentionShape(torch.bfloat16, 8, 1, 512, 32), "torch"),
        ("npu_rotary_mul", "rotate_pairs", RowShape(torch.bfloat16, 64), "torch"),
    ],
)
def test_a_faulty_operator_gives_way(a2, change_settings, fault, operator, role, shape, successor):
    def choose():
        resolver = KernelResolver(a2)
        resolver.resolve(OPS[role], shape)
        return resolver.names()[role], resolver.warnings

    name, warnings = choose()
    assert (name != successor, warnings) == (True, [])
    change_settings(**{fault: frozenset([operator])})
    name, (warning,) = choose()
    assert name == successor
    assert f"for {role}, because" in warning


def test_a_decode_pads_its_heads_for_an_older_cann(a2, monkeypatch, change_settings):
    from ascend_overlay.simulator.kernels import latent_attention

    def choose():
        resolver = KernelResolver(a2)
        resolver.resolve(OPS["latent_decode"], DENSE)
        return resolver.names()["latent_decode"]

    assert choose() == FUSED
    monkeypatch.setattr(latent_attention, "HEAD_COUNTS", (32, 64, 128))
    assert choose() == f"{FUSED} (padded)"
    change_settings(missing_ops=frozenset([FUSED]))
    assert choose() == "torch"


@pytest.mark.parametrize("shape", [DENSE, INT8, SPARSE._replace(int8_cache=True)])
def test_transfers_see_rows_in_the_models_order_of_channels(a2, shape):
    order, slots = CacheOrder.of(a2, shape), torch.arange(128, 384)
    kernel, in_use = order.converting(NATIVE_BLOCKS), Slots(slots.npu(), 128)
    assert order == (True, shape == INT8)
    for page in shape.pages:
        rows = torch.randint(-99, 99, (2, 128, 1, page.head_size)).to(page.dtype)
        held = rows if page.head_size == 512 else torch.cat((rows[..., ::2], rows[..., 1::2]), -1)
        sender, receiver = (a2.allocate_blocks(3, page) for _ in range(2))
        in_use.write(*order.view([sender]), held.flatten(0, 2).npu())
        assert torch.equal(kernel.read(sender, [2, 1]).cpu(), rows.flip(0))
        kernel.write(receiver, [1, 2], rows)
        assert torch.equal(receiver.cpu(), sender.cpu())
