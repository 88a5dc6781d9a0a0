"""The card draws from the distribution of vLLM's sampler, with noise that a seed fixes."""

import numpy as np
import pytest
import torch

from ascend_overlay.devices.ops.top_k_top_p import native_top_k_top_p
from ascend_overlay.devices.sampling import draw
from tests.sampling.rig import Rig, params

VOCABULARY = 4500  # two ranges of 4,096, the last of them padded
ROWS, ROUNDS = 100, 12
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.4, "presence_penalty": 0.6}
CASES = {
    "temperature": {"temperature": 0.7},
    "hot": {"temperature": 2.0},
    "top-k": {"temperature": 1.0, "top_k": 7},
    "long top-k": {"temperature": 1.5, "top_k": 200},
    "top-p": {"temperature": 1.0, "top_p": 0.8},
    "top-k and top-p": {"temperature": 1.3, "top_k": 20, "top_p": 0.6},
    "min-p": {"temperature": 1.0, "min_p": 0.2},
    "all filters": {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "min_p": 0.05},
    "penalties": {"temperature": 0.9} | PENALTIES,
    "penalties and filters": {"temperature": 0.7, "top_k": 20, "top_p": 0.8} | PENALTIES,
}
IN_CI = ("hot", "top-p", "all filters", "penalties", "penalties and filters")


def coarse_logits(seed):
    """With many ties, as bfloat16 gives."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(VOCABULARY, generator=generator) * 12).round() / 4


def chances(rig, logits):
    """Return vLLM's for request 0. Its sort leaves open which equal tokens stay: the higher ids."""
    processed = rig.processed(rig.batch(["0"]), logits[None].clone())[0].double().softmax(-1)
    for value in processed[processed > 0].unique()[:1]:
        tied = (logits == logits[processed == value][0]) & ((processed == value) | (processed == 0))
        processed[tied] = processed[tied].sort().values
    return processed


def surprise(tokens, expected):
    """Pearson's statistic, in standard deviations above its mean. Rare tokens are pooled."""
    expected, order = (expected * len(tokens)).sort(descending=True)
    found = tokens.bincount(minlength=len(expected))[order].double()
    bins = ((expected.cumsum(0) - expected) / 30).long().unique(return_inverse=True)[1]
    bins = bins.clamp(max=max(int(bins.max()) - 1, 1))
    found, expected = (bins.bincount(x) for x in (found, expected))
    freedom = len(found) - 1
    return (((found - expected) ** 2 / expected).sum() - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=() if x in IN_CI else pytest.mark.full) for x in CASES]
)
def test_draws_follow_vllms_distribution(card, case):
    rig, logits, options = Rig(card, ROWS, VOCABULARY), coarse_logits(0), CASES[case]
    best, names, tokens = logits.topk(5).indices.tolist(), list(map(str, range(ROWS))), []
    history = best[:2], [best[1], best[2], best[2], best[4]]
    for round_ in range(ROUNDS):
        for row, name in enumerate(names):
            rig.add(name, params(seed=round_ * ROWS + row, **options), *history)
        tokens.append(rig.launch(rig.batch(names), logits.expand(ROWS, -1))().tokens[:, 0])
    tokens, expected = torch.cat(tokens), chances(rig, logits)
    assert expected[tokens].min() > 0
    assert surprise(tokens, expected) < 4

    # The test can fail: on other logits, or without the penalties.
    if PENALTIES.keys() < options.keys():
        rig.add("0", params(**{k: x for k, x in options.items() if k not in PENALTIES}), *history)
    else:
        logits = logits * 1.4
    assert surprise(tokens, chances(rig, logits) * 0.999 + 1e-7) > 4


@pytest.mark.parametrize("case", [x for x in CASES if {"top_k", "top_p"} & CASES[x].keys()][:4])
def test_exactly_vllms_tokens_stay_in_the_draw(npu, case):
    rig, options = Rig(npu, 1, VOCABULARY), CASES[case]
    rig.add("0", params(**options), [0])
    logits = torch.stack([coarse_logits(seed) for seed in range(20)])
    k = torch.full((20,), options.get("top_k", VOCABULARY))
    p = torch.full((20,), options.get("top_p", 1.0))
    kept = native_top_k_top_p(logits / options["temperature"], k, p) > 0
    assert torch.equal(kept, torch.stack([chances(rig, row) > 0 for row in logits]))


def test_noise_is_exponential_and_independent_between_tokens_positions_and_seeds():
    seeds, positions = (x.flatten() for x in np.mgrid[-100:100, :100])
    offsets = torch.from_numpy(draw.noise_offsets(seeds, positions).astype(np.float32))
    table, ids = torch.from_numpy(draw.noise_table(VOCABULARY)), torch.arange(20).int()[None]
    uniform = draw.exponential_noise(table, offsets, ids).neg().exp().view(200, 100, 20)
    bins = (uniform * 16).long().clamp(max=15)
    for dim in range(3):
        first, second = (bins.movedim(dim, 0)[start::2].flatten() for start in (0, 1))
        assert surprise(first * 16 + second, torch.full((256,), 1 / 256).double()) < 4
    assert 20 <= (uniform > 1 - 1e-4).sum() <= 60  # with which a rare token wins


@pytest.mark.parametrize("graphs", [(), (16,)])
def test_what_its_neighbours_need_does_not_change_a_requests_tokens(card, graphs):
    cases = CASES | {"greedy": {}, "barred": {"temperature": 1, "bad_words": [[3]], "logprobs": 1}}
    rig, answers = Rig(card, 16, VOCABULARY, graphs=graphs), []
    for batches in [[name] for name in cases], [list(cases)]:
        for seed, (name, options) in enumerate(cases.items()):
            rig.add(name, params(seed=seed, **options), [5])
        for step in range(6):
            for names in batches:
                rig.step(names, coarse_logits(step).expand(len(names), -1))
        answers.append([rig.outputs(name) for name in cases])
    assert answers[0] == answers[1]


@pytest.mark.parametrize("top_k", [0, 5])
def test_the_least_top_p_leaves_the_likeliest_token(card, top_k):
    rig, logits = Rig(card, 1, VOCABULARY), coarse_logits(1)
    logits[77] = logits.max() + 0.25
    rig.add("0", params(temperature=2, top_k=top_k, top_p=1e-50), [5])
    assert [int(rig.step(["0"], logits[None]).result.tokens) for _ in range(5)] == [77] * 5
