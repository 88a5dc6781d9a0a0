"""Sampling on the card, against vLLM's filters and the softmax."""

import numpy as np
import pytest
import torch

from ascend_overlay.devices import sampling
from ascend_overlay.devices.ops.row_max_abs import native_row_max_abs
from ascend_overlay.devices.sampling import SamplingMode
from ascend_overlay.runner.sample import noise

VOCABULARY = 6000  # two stretches of 4,096, the last of them padded
DRAWS = 3000
CASES = {
    "temperature": (0.7, 0, 1, 0),
    "hot": (2.0, 0, 1, 0),
    "top-k": (1.0, 7, 1, 0),
    "long top-k": (1.5, 200, 1, 0),
    "top-p": (1.0, 0, 0.8, 0),
    "top-k and top-p": (1.3, 20, 0.6, 0),
    "min-p": (1.0, 0, 1, 0.2),
    "all": (1.2, 30, 0.9, 0.05),
}


def coarse_logits(seed):
    """With many ties, as bfloat16 gives."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(VOCABULARY, generator=generator) * 12).round() / 4


def settings_for(case, seeds, position=0):
    keys = noise.row_keys(np.asarray(seeds), np.full(len(seeds), position))
    ids = noise.scramble(np.arange(sampling.noise_size(VOCABULARY)))
    columns = (np.full(len(seeds), value) for value in case)
    return sampling.pack_settings(*columns, np.exp(noise.gumbel_noise(keys, ids, False)))


def reference(logits, temperature, top_k, top_p, min_p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    scaled = logits[None] / temperature
    scaled.masked_fill_(scaled < scaled.max() + torch.tensor(min_p).log(), -torch.inf)
    limits = torch.tensor([top_k or VOCABULARY]), torch.tensor([top_p]) if top_p < 1 else None
    chances = apply_top_k_top_p_pytorch(scaled, *limits)[0].double().softmax(-1)
    # Which of equal tokens vLLM keeps is up to an unstable sort. Ours keeps the higher ids.
    return chances.scatter(0, logits.argsort(stable=True), chances.sort().values)


def surprise(tokens, expected):
    """Pearson's statistic, in standard deviations above its mean. Rare tokens are pooled."""
    expected, order = (expected * len(tokens)).sort(descending=True)
    found = tokens.bincount(minlength=VOCABULARY)[order].double()
    bins = ((expected.cumsum(0) - expected) / 30).long().unique(return_inverse=True)[1]
    bins = bins.clamp(max=max(int(bins.max()) - 1, 1))
    found, expected = (bins.bincount(x) for x in (found, expected))
    freedom = len(found) - 1
    return (((found - expected) ** 2 / expected).sum() - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_draws_follow_the_reference_distribution(npu, case):
    logits, settings = coarse_logits(0), settings_for(case, range(DRAWS))
    rows, work = logits.expand(500, -1).npu(), sampling.mode_for(settings)
    parts = torch.from_numpy(settings).npu().split(500)
    tokens = torch.cat([sampling.choose(rows, part, work).cpu() for part in parts]).flatten()
    expected = reference(logits, *case)
    assert expected[tokens].min() > 0
    assert surprise(tokens, expected) < 4
    assert surprise(tokens, reference(logits * 1.3, *case) * 0.999 + 1e-7) > 4  # it can fail


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_exactly_vllms_tokens_stay_in_the_draw(case):
    settings = settings_for(case, range(20))
    logits = torch.stack([coarse_logits(seed) for seed in range(20)])
    count = VOCABULARY if sampling.mode_for(settings) is SamplingMode.RANK_ALL else 128
    kept = sampling._filter((logits / case[0]).softmax(-1), torch.from_numpy(settings), count)
    assert torch.equal(kept > 0, torch.stack([reference(row, *case) > 0 for row in logits]))


def test_what_its_neighbours_need_does_not_change_a_requests_token(npu):
    cases = [(0, 0, 1, 0), (0, 5, 0.5, 0), *CASES.values()]
    logits = torch.stack([coarse_logits(seed) for seed in range(30)]).npu()
    for case in cases:
        settings = settings_for(case, range(30), position=9)
        enough = [work for work in SamplingMode if work >= sampling.mode_for(settings)]
        given = torch.from_numpy(settings).npu()
        first, *others = (sampling.choose(logits, given, work).tolist() for work in enough)
        assert all(tokens == first for tokens in others), case


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("top", [0, 3])
def test_the_report_holds_ids_scores_and_ranks(npu, top, normalize):
    logits = torch.tensor([[1.0, 4, 2, 3], [0, 65504, 1, 2]])
    on_card, chosen = logits.npu(), torch.tensor([[2], [0]]).npu()
    max_abs = native_row_max_abs(on_card)
    sampling.mask_non_finite(on_card, max_abs, 65504)
    found = sampling.report(on_card, max_abs, chosen, top, normalize).cpu()
    ids = [2, 1, 3, 2][: top + 1]
    scores = logits[0].log_softmax(0) if normalize else logits[0]
    assert found[0].tolist() == pytest.approx([4, *ids, *scores[ids].tolist(), 3])
    assert found[1, 0] == 65504
    assert not on_card[1].any()


@pytest.mark.parametrize("top_k", [0, 5])
def test_the_least_top_p_leaves_the_likeliest_token(npu, top_k):
    logits, settings = torch.randn(4, VOCABULARY), settings_for((1, top_k, 1e-50, 0), range(4))
    given = torch.from_numpy(settings).npu()
    chosen = sampling.choose(logits.npu(), given, sampling.mode_for(settings))
    assert chosen.flatten().tolist() == logits.argmax(-1).tolist()
