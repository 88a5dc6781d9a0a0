"""Records the card's tensors, and lets the host compare its own with them and go on from them.

As the host takes over each of the card's results, the next module gets the same input on both
sides. So a module's error is its own, however deep the model and whatever went wrong before it.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.verify.verdict import HUGE, LayerError

Recorded = dict[tuple[str, str, int, str], Tensor]  # by site


class Site(NamedTuple):
    """Names one tensor of a step, in the same way on every device."""

    layer: str  # the module whose code made it
    before: str  # the child that it goes into, or "" if the module returns it
    call: int  # how often the step has been here
    place: str  # among the arguments or the results


class Recorder:
    """Copies the tensors of one step to the host."""

    def __init__(self) -> None:
        self.tensors: Recorded = {}
        self._latest: deque[Tensor] = deque(maxlen=6)

    def __call__(self, site: Site, tensor: Tensor, is_choice: bool) -> None:
        copy = tensor.to("cpu", copy=True)
        # One module's result is the next one's input, and is stored once.
        same = next((x for x in self._latest if x.dtype == copy.dtype and x.equal(copy)), None)
        if same is None:
            self._latest.append(same := copy)
        self.tensors[site.layer, site.before, site.call, site.place] = same


class Comparer:
    """Gathers each token's error at each site, by phase."""

    def __init__(self) -> None:
        self._errors: dict[tuple[Site, str, bool], list[float]] = defaultdict(list)
        self._order: dict[Site, int] = {}

    def begin_step(self, recorded: Recorded, phases: list[str]) -> None:
        self._recorded, self._phases, self._seen = recorded, phases, 0

    def __call__(self, site: Site, tensor: Tensor, is_choice: bool) -> None:
        self._seen += 1
        theirs = self._recorded.get(site)
        if theirs is None or theirs.shape != tensor.shape:  # the card has fused it with the next
            return
        self._order.setdefault(site, self._seen)
        errors = _choice_errors(theirs, tensor) if is_choice else row_errors(theirs, tensor)
        phases = self._phases
        if len(errors) != len(phases):  # its rows are heads, or one worker's share of the tokens
            phases = [max(phases, key=phases.count)] * len(errors)
        for phase, error in zip(phases, errors.tolist(), strict=True):
            self._errors[site, phase, is_choice].append(error)
        is_expanded = any(
            n > 1 and not x for n, x in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if theirs.isfinite().all() and not is_expanded:
            tensor.copy_(theirs)

    def errors(self, stage: int) -> Iterator[LayerError]:
        for (site, phase, is_choice), errors in self._errors.items():
            # Rounding decides a near-tie, so a few tokens may rightly get another expert.
            worst = median_low(errors) if is_choice else max(errors)
            order = stage, self._order[site]
            yield LayerError(site.layer, site.before, phase, median_low(errors), worst, order)


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Return each token's distance, relative to its expected length or, if more, the usual one."""
    found, expected = (_by_token(x).double() for x in (found, expected))
    distances = torch.where(found == expected, 0, found - expected).norm(dim=1)
    lengths = expected.nan_to_num(0, 0, 0).norm(dim=1)
    errors = distances / lengths.clamp(min=max(float(lengths.median()), 1e-6))
    return errors.nan_to_num(HUGE, HUGE).clamp(max=HUGE)


def _by_token(x: Tensor) -> Tensor:
    return (x[0] if x.ndim > 2 and len(x) == 1 else x).flatten(1)  # transformers adds a batch


def _choice_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Compare the chosen ids, or their weights, in whatever order each side lists them."""
    found, expected = found.sort().values, expected.sort().values
    if found.is_floating_point():
        return row_errors(found, expected)
    return (found != expected).any(1).float()
