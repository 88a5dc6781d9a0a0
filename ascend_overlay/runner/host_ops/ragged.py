"""Does the index arithmetic of batches whose requests differ in length.

The work is done on numpy views of the tensors: on a few dozen integers, a numpy call costs a
fraction of a torch call.
"""

import numpy as np
import torch


def flatten(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's run and its offset in that run, for runs laid end to end.

    Lengths [2, 0, 1] give runs [0, 0, 2] and offsets [0, 1, 0].
    """
    if (lengths == 1).all():  # as in every decode step
        return np.arange(len(lengths)), np.zeros(len(lengths), np.intp)
    runs = np.repeat(np.arange(len(lengths)), lengths)
    starts = np.cumsum(lengths) - lengths
    return runs, np.arange(len(runs)) - starts[runs]


def spans(boundaries: torch.Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and lengths of the first `count` spans. Later boundaries are padding.

    Boundaries [0, 2, 5, 5] and a count of 2 give starts [0, 2] and lengths [2, 3].
    """
    edges = boundaries.numpy()[: count + 1]
    return edges[:-1], edges[1:] - edges[:-1]
