"""On the host, a small top-k spares the sort and changes no result."""

import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from ascend_overlay.runner.sample.host_top_k import filter_candidates

VOCABULARY = 5000


def _filtered(logits, k, p):
    widths = []

    def apply(logits, k, p):
        widths.extend([logits.shape[1]] * len(logits))
        return apply_top_k_top_p_pytorch(logits, k, p)

    found = filter_candidates(apply, logits.clone(), k, p)
    assert torch.equal(found, apply_top_k_top_p_pytorch(logits.clone(), k, p))
    return widths


@pytest.mark.parametrize("with_top_p", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_the_same_logits_stay_as_in_vllm(seed, with_top_p):
    generator = torch.Generator().manual_seed(seed)

    def choose(*values):
        return torch.tensor(values)[torch.randint(len(values), (40,), generator=generator)]

    # From no ties to hundreds, and from every token allowed to fewer than k.
    step = choose(1e-6, 1 / 16, 2.0)[:, None]
    logits = (torch.randn(40, VOCABULARY, generator=generator) * 2 / step).round() * step
    logits[torch.arange(VOCABULARY) >= choose(3, 100, VOCABULARY, VOCABULARY)[:, None]] = -torch.inf
    k = choose(1, 2, 20, 50, 500, 3000, VOCABULARY).int()
    widths = _filtered(logits, k, choose(0.013, 0.61, 0.93, 1.0) if with_top_p else None)
    assert 0 < widths.count(VOCABULARY) < len(widths)


def test_no_row_is_sorted_whole_for_a_small_top_k_or_for_its_neighbours():
    logits = torch.randn(3, VOCABULARY, generator=torch.Generator().manual_seed(0))
    widths = _filtered(logits, torch.tensor([20, VOCABULARY, 50]), torch.tensor([0.8, 1, 1]))
    assert widths == [82, 82]
