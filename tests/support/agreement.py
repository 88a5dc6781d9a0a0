"""What it means to agree with transformers."""

import torch

from tests.support.models import reference_logprobs

MEAN_LOGPROB_ERROR = 0.05


def assert_agrees(model, answers, exact):
    for answer in answers:
        assert answer.tokens
        expected = reference_logprobs(model, answer.prompt + answer.tokens, len(answer.tokens))
        assert_matches(answer, expected, exact)


def assert_matches(answer, expected, exact):
    """In float32 each token is transformers' greedy one, given those before; so all are."""
    chosen = expected[range(len(expected)), answer.tokens]
    error = (chosen - torch.tensor(answer.logprobs)).abs()
    if exact:
        assert answer.tokens == expected.argmax(-1).tolist()
        assert error.max() < 1e-3, error
    else:
        assert error.mean() < MEAN_LOGPROB_ERROR, error
        assert (expected.amax(-1) - chosen).mean() < MEAN_LOGPROB_ERROR
