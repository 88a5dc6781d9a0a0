"""The ring of finished answers that `suffix` drafts from."""

import numpy as np
import pytest

from ascend_overlay.runner.spec_decode.methods.suffix import Corpus


@pytest.mark.parametrize("capacity", [1, 2, 7, 50, 400])
def test_a_ring_of_any_size_finds_its_newest_answer_and_drafts_only_real_tokens(capacity):
    generator, corpus = np.random.default_rng(capacity), Corpus(capacity)
    for number in range(60):
        answer = 100 * number + generator.permutation(generator.integers(1, 40))
        corpus.add(answer)
        kept = answer[max(len(answer) + 1 - capacity, 0) :]
        if len(kept) > 4:
            length, places = corpus.matches(kept[:4])
            assert length == 4
            assert corpus.most_frequent(places, 50).tolist() == kept[4:].tolist()
        _, places = corpus.matches(generator.integers(0, 100 * number + 40, 3))
        assert (corpus.most_frequent(places, 5) >= 0).all()
