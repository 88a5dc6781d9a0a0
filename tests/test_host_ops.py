"""The host functions against plain loops, and the properties that sampling must have."""

import math

import numpy as np
import pytest
import torch

from ascend_overlay.runner import host_ops
from ascend_overlay.runner.sample import noise

INF, NAN = math.inf, math.nan
UNTOUCHED = -7
MAX_REQS, MAX_LEN, MAX_TOKENS, VOCAB = 8, 32, 48, 20


def i32(values):
    return torch.tensor(values, dtype=torch.int32)


def i64(values):
    return torch.tensor(values, dtype=torch.int64)


def blank(*shape, dtype=torch.int32):
    return torch.full(shape, UNTOUCHED, dtype=dtype)


class Batch:
    """Up to six requests in shuffled rows, some in prefill and some past it, then padding."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.size = seed % 7
        self.mapping = i64(self.rng.permutation(MAX_REQS)[: self.size])
        self.lengths = self.ints(1, 7, self.size)
        self.starts = i32([0, *np.cumsum([*self.lengths.tolist(), 0, 0])])
        self.computed = self.ints(0, 16, MAX_REQS)
        self.prefill = self.ints(1, 20, MAX_REQS)
        self.history = self.ints(1, VOCAB, MAX_REQS, MAX_LEN)

    def ints(self, low, high, *shape):
        return i32(self.rng.integers(low, high, shape))

    def requests(self):
        """Each request's place in the batch and its row in the tables."""
        return enumerate(self.mapping.tolist())

    def tokens(self):
        """Each token's place in the batch, its request's row and its position there."""
        for request, state in self.requests():
            for offset in range(self.lengths[request]):
                yield int(self.starts[request]) + offset, state, int(self.computed[state]) + offset


@pytest.fixture(params=range(14))
def batch(request):
    return Batch(request.param)


def test_gathering_copies_only_the_blocks_in_use(batch):
    counts = batch.ints(0, MAX_LEN + 1, MAX_REQS)
    output, expected = blank(MAX_REQS + 1, MAX_LEN), blank(MAX_REQS + 1, MAX_LEN)
    for request, state in batch.requests():
        expected[request, : counts[state]] = batch.history[state, : counts[state]]
    expected[batch.size : MAX_REQS] = 0

    host_ops.gather_block_table_cpu(batch.history, output, batch.mapping, counts, MAX_REQS)

    assert torch.equal(output, expected)


@pytest.mark.parametrize("enabled", [True, False])
def test_slots_exceed_32_bits_and_skip_unmapped_requests(batch, enabled):
    table = batch.ints(2**30, 2**31, MAX_REQS, MAX_LEN)
    batch.mapping[1:2] = -1
    positions, slots = blank(MAX_TOKENS, dtype=torch.int64), blank(MAX_TOKENS, dtype=torch.int64)
    expected = [-1] * MAX_TOKENS
    for token, state, position in batch.tokens():
        positions[token] = position
        if enabled and state >= 0:
            expected[token] = int(table[state, position // 3]) * 3 + position % 3

    host_ops.compute_slot_mapping_cpu(
        table, slots, batch.mapping, batch.starts, positions, 3, enabled, -1
    )

    assert slots.tolist() == expected


def test_prefill_inputs_and_lookahead(batch):
    inputs, ahead = blank(MAX_TOKENS), blank(3, MAX_REQS)
    expected_inputs, expected_ahead = inputs.clone(), ahead.clone()
    for token, state, position in batch.tokens():
        if batch.computed[state] < batch.prefill[state]:
            expected_inputs[token] = batch.history[state, position]
            rest = batch.history[state, position + 1 : batch.prefill[state]].tolist()
            expected_ahead[:, state] = i32([*rest, 0, 0, 0][:3])

    host_ops.prepare_prefill_inputs_cpu(
        inputs, ahead, batch.mapping, batch.starts, batch.history, batch.prefill, batch.computed
    )

    assert torch.equal(inputs, expected_inputs)
    assert torch.equal(ahead, expected_ahead)


def test_positions_and_lengths(batch):
    positions, lengths = blank(MAX_TOKENS, dtype=torch.int64), blank(MAX_REQS)
    expected = positions.clone()
    for token, _, position in batch.tokens():
        expected[token] = position

    host_ops.prepare_pos_seq_lens_cpu(
        batch.mapping, batch.starts, batch.computed, positions, lengths
    )

    assert torch.equal(positions, expected)
    assert torch.equal(lengths[: batch.size], batch.computed[batch.mapping] + batch.lengths)
    assert not lengths[batch.size :].any()


def test_mrope_positions_in_a_strided_buffer(batch):
    stored, deltas = batch.ints(0, 99, MAX_REQS * 3, MAX_LEN), batch.ints(-9, 9, MAX_REQS)
    positions = blank(3, MAX_TOKENS + 1, dtype=torch.int64)[:, :-1]
    expected = positions.clone()
    for token, state, position in batch.tokens():
        if position < batch.prefill[state]:
            expected[:, token] = stored[3 * state : 3 * state + 3, position]
        else:
            expected[:, token] = position + deltas[state]

    host_ops.prepare_mrope_positions_cpu(
        positions, stored, deltas, batch.mapping, batch.starts, batch.prefill, batch.computed
    )

    assert torch.equal(positions, expected)


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_decode_inputs_are_the_last_token_then_the_drafts(batch, new_tokens):
    last, drafts = batch.ints(100, 200, MAX_REQS, 1).long(), batch.ints(200, 300, MAX_REQS, 3)
    counts = torch.minimum(batch.ints(1, 4, batch.size), batch.lengths).tolist()
    seq_lens = batch.computed[batch.mapping] + batch.lengths
    inputs, expected, wanted = blank(MAX_TOKENS), blank(MAX_TOKENS), []
    for request, state in batch.requests():
        end, count = int(batch.starts[request + 1]), counts[request]
        wanted += range(end - count, end)
        if seq_lens[request] > batch.prefill[state]:
            expected[end - count + new_tokens : end] = drafts[state, : count - new_tokens]
            if new_tokens and seq_lens[request] - count >= batch.prefill[state]:
                expected[end - count] = last[state, 0]

    indices = host_ops.combine_sampled_and_draft_tokens_cpu(
        input_ids=inputs,
        idx_mapping=batch.mapping,
        last_sampled_tokens=last,
        query_start_loc=batch.starts,
        seq_lens=seq_lens,
        prefill_len=batch.prefill,
        draft_tokens=drafts.long(),
        cu_num_logits=i32([0, *np.cumsum(counts)]),
        num_logits=sum(counts),
        num_new_sampled_tokens=new_tokens,
    )

    assert indices.tolist() == wanted
    assert torch.equal(inputs, expected)


def test_prompt_logprob_targets_are_the_next_tokens(batch):
    expected = [int(batch.history[state, position + 1]) for _, state, position in batch.tokens()]
    targets = host_ops.get_prompt_logprobs_token_ids_cpu(
        len(expected), batch.starts, batch.mapping, batch.computed, batch.history
    )
    assert targets.tolist() == expected


def test_a_prompt_may_fill_the_model_length():
    history, total, last = i32([[5, 6, 7], [1, 2, 3]]), i32([3, 3]), i64([[0], [0]])
    mapping, starts, computed = i64([0]), i32([0, 3]), i32([0, 0])

    targets = host_ops.get_prompt_logprobs_token_ids_cpu(3, starts, mapping, computed, history)
    host_ops.post_update_cpu(
        mapping, computed, last, None, i64([[9]]), i32([1]), i32([0]), starts, history, total
    )

    assert targets[:2].tolist() == [6, 7]
    assert history.tolist() == [[5, 6, 7], [1, 2, 3]]
    assert last.tolist() == [[9], [0]]


@pytest.mark.parametrize("with_queries", [True, False])
def test_post_update_counts_repeats_and_skips_unmapped_requests(batch, with_queries):
    batch.mapping[1:2] = -1
    sampled = batch.ints(0, 2, batch.size, 3).long()
    accepted, rejected = batch.ints(0, 4, batch.size), batch.ints(0, 2, batch.size)
    actual = {
        "num_computed_tokens": batch.computed,
        "last_sampled_tokens": blank(MAX_REQS, 1, dtype=torch.int64),
        "output_bin_counts": batch.ints(0, 5, MAX_REQS, VOCAB),
        "all_token_ids": batch.history,
        "total_len": batch.prefill,
    }
    expected = {name: tensor.clone() for name, tensor in actual.items()}
    for request, state in batch.requests():
        if state < 0:
            continue
        queried = batch.lengths[request] if with_queries else 0
        expected["num_computed_tokens"][state] += queried - rejected[request]
        for token in sampled[request, : accepted[request]]:
            expected["last_sampled_tokens"][state] = token
            expected["output_bin_counts"][state, token] += 1
            expected["all_token_ids"][state, expected["total_len"][state]] = token
            expected["total_len"][state] += 1

    host_ops.post_update_cpu(
        idx_mapping=batch.mapping,
        sampled_tokens=sampled,
        num_sampled=accepted,
        num_rejected=rejected,
        query_start_loc=batch.starts if with_queries else None,
        **actual,
    )

    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def biased(logits, *, allowed=(), bias=None, stops=(), position=0, restore=False, state=0):
    """One row of logits after the options of a request whose minimum length is 5."""

    def listed(values):
        # The entry past the count stands for what an earlier request left behind.
        return i32([len(values)]), i32([[*values, 0]])

    bias = bias or {}
    row = torch.tensor([logits], dtype=torch.float32)
    num_stops, stop_ids = listed(stops)
    host_ops.apply_logit_bias_cpu(
        *(row, i64([state]), i64([position]), *listed(allowed), *listed(bias)),
        torch.tensor([[*bias.values(), 50.0]]),
        *(i32([5]), num_stops, i32([restore]), stop_ids, restore),
    )
    return row[0].tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 2, 3]),
        ({"allowed": [2, 1, 2], "bias": {1: 0.5, 0: 100.0}}, [-INF, 2.5, 3]),
        ({"stops": [1], "position": 3}, [1, -INF, 3]),
        ({"stops": [1], "position": 4}, [1, 2, 3]),
        ({"allowed": [1], "stops": [1]}, [-INF, -INF, -INF]),
        ({"allowed": [1], "stops": [1, 2], "bias": {1: 1.0}, "restore": True}, [-INF, 3, -INF]),
        ({"allowed": [1, 2], "stops": [1], "restore": True}, [-INF, -INF, 3]),
        ({"allowed": [1], "bias": {1: 1.0}, "stops": [2], "state": -1}, [1, 2, 3]),
        ({"allowed": [1, 2, 3], "bias": {99: 1.0, -1: 1.0}, "stops": [3, -1]}, [-INF, 2, 3]),
    ],
)
def test_logit_bias_options(options, expected):
    assert biased([1, 2, 3], **options) == expected


def sample(logits, *, temperature=1.0, seeds=0, positions=None, fp64=False, drafting=False):
    """A token for each row, as its own request. Positions count up unless they are given."""
    rows = torch.arange(len(logits))
    return host_ops.gumbel_sample_cpu(
        logits,
        rows,
        torch.as_tensor(temperature).expand(len(rows)),
        torch.as_tensor(seeds).expand(len(rows)),
        rows if positions is None else torch.as_tensor(positions).expand(len(rows)),
        apply_temperature=True,
        is_drafting=drafting,
        use_fp64=fp64,
    )


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_follows(tokens, probabilities):
    """Chi-square, within four standard deviations."""
    expected = probabilities.double() * len(tokens)
    observed = torch.bincount(tokens, minlength=len(expected))
    freedom = len(expected) - 1
    assert ((observed - expected) ** 2 / expected).sum() < freedom + 4 * math.sqrt(2 * freedom)


both_precisions = pytest.mark.parametrize("fp64", [False, True])


@both_precisions
@pytest.mark.parametrize("varying", ["positions", "seeds", "high seed bits"])
def test_samples_follow_the_softmax_at_the_temperature(fp64, varying):
    logits, steps = normal(40), torch.arange(40_000)
    seeds, positions = {
        "positions": (-5, steps),
        "seeds": (steps, 3),
        "high seed bits": (steps << 32, 3),
    }[varying]
    tokens = sample(
        logits.expand(len(steps), -1), temperature=0.7, seeds=seeds, positions=positions, fp64=fp64
    )
    assert_follows(tokens, (logits / 0.7).softmax(0))


def test_neighbouring_streams_are_independent():
    logits = torch.zeros(40_000, 6)
    tokens = sample(logits, seeds=1)
    for other in (sample(logits, seeds=2), sample(logits, seeds=1, drafting=True), tokens.roll(1)):
        assert_follows(tokens * 6 + other, torch.full((36,), 1 / 36))


def test_the_tail_of_a_large_vocabulary_gets_its_share():
    # No tail token is likelier than two in a million, and together they hold a quarter.
    logits = torch.zeros(150_000)
    logits[0] = math.log(3 * (len(logits) - 1))
    tokens = sample(logits.expand(600, -1))
    head_or_tail_fifth = torch.where(tokens == 0, 5, tokens // 30_000)
    assert_follows(head_or_tail_fifth, torch.tensor([0.05] * 5 + [0.75]))


def test_noise_keeps_its_precision_to_both_ends():
    # Sampling cannot reach these draws in a test, though a server meets them every day.
    bits = np.array([0, 1, 2, 100, 2**8, 2**16, 2**24, 2**31], dtype=np.uint32)
    exact = [-math.log(-math.log1p(-(int(value) + 0.5) / 2**32)) for value in bits]
    np.testing.assert_allclose(noise.from_32_bits(bits), exact, rtol=1e-6)

    highest, lowest = noise.from_32_bits(np.array([0, 2**32 - 1], dtype=np.uint32))
    assert 25 < highest - lowest < noise.SPREAD_32
    lowest, highest = noise.from_53_bits(np.array([0, 2**53 - 1]))
    assert 40 < highest - lowest < noise.SPREAD_64


@both_precisions
@pytest.mark.parametrize("vocab", [257, 50_021])
def test_a_row_draws_the_same_token_in_any_batch(fp64, vocab):
    # Alone, a masked row skips most of the noise; beside an unmasked row it does not.
    logits = normal(12, vocab)
    logits[::3] = logits[::3].where(logits[::3] > 1.5, -INF)
    temperatures = torch.tensor([1.0, 0.0, 0.6, 1.4]).repeat(3)
    seeds, positions = torch.arange(12) - 2**62, torch.arange(12) * 1000

    def draw(rows):
        options = {"seeds": seeds[rows], "positions": positions[rows], "fp64": fp64}
        return sample(logits[rows], temperature=temperatures[rows], **options).tolist()

    together = draw(list(range(12)))
    assert [draw([row])[0] for row in range(12)] == together
    assert draw(list(range(11, -1, -1))) == together[::-1]


def test_noise_is_drawn_only_where_it_can_matter(monkeypatch):
    drawn = []
    gumbel_noise = noise.gumbel_noise

    def recording(keys, tokens, use_fp64):
        drawn.append((len(keys), len(tokens)))
        return gumbel_noise(keys, tokens, use_fp64)

    monkeypatch.setattr(noise, "gumbel_noise", recording)
    logits = normal(3, 100)
    assert torch.equal(sample(logits, temperature=0.0), logits.argmax(1))
    assert drawn == []
    logits[1, 5:] = -INF
    sample(logits, temperature=[0.0, 1.0, 0.0])
    assert drawn == [(1, 5)]


@both_precisions
@pytest.mark.parametrize("temperature", [0.0, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("row", "token"),
    [
        ([NAN, -INF, -60.0, NAN], 2),
        ([NAN, 5.0, INF, INF], 2),
        ([-INF, -INF, -INF, -INF], 0),
        ([NAN, NAN, NAN, NAN], 0),
    ],
)
def test_logits_that_are_not_finite(row, token, dtype, temperature, fp64):
    logits = torch.tensor([row] * 50, dtype=dtype)
    before = logits.clone()
    assert sample(logits, temperature=temperature, fp64=fp64).tolist() == [token] * 50
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


def test_an_empty_batch_samples_nothing():
    tokens = sample(torch.empty(0, 10))
    assert (tokens.shape, tokens.dtype) == ((0,), torch.int64)
