"""Decides from the measured errors whether the device gives the host's answers."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from ascend_overlay.verify.requests import DECODE, PHASES

HUGE = 1e9  # stands for an error that is not finite, which JSON cannot hold
GRAPHS = "graphs"
# Of a layer's usual token. In int8, an input that rounds the other way moves by a whole step.
_TOLERANCE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2}
_QUANTIZED_TOLERANCE = 8e-2
_WORST_TOKEN_FACTOR = 4
# Rounding adds up over a deep model, so this only catches what no single layer shows.
_MEAN_ERROR, _QUANTIZED_MEAN_ERROR = 0.25, 0.5
_GRAPH_FACTOR = 3


class LayerError(NamedTuple):
    """Holds the errors of one tensor in one phase, on one worker."""

    layer: str
    before: str
    phase: str
    median: float  # over tokens
    worst: float
    order: Sequence[int]  # the pipeline stage, and the place within a step


class TokenError(NamedTuple):
    """Holds how far one token is from the host's own run."""

    phase: str
    was_replayed: bool
    logprob: float  # as served
    state: float  # of the final hidden state, as served
    eager_state: float


class Limits(NamedTuple):
    median: float
    worst: float
    mean_error: float

    @classmethod
    def of(cls, dtype: str, is_quantized: bool) -> "Limits":
        median = _QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE[dtype]
        mean_error = _QUANTIZED_MEAN_ERROR if is_quantized else _MEAN_ERROR
        return cls(median, _WORST_TOKEN_FACTOR * median, mean_error)

    def share(self, error: LayerError) -> float:
        """Return how much of what is allowed an error takes. Above 1, its layer is off."""
        return max(error.median / self.median, error.worst / self.worst)


def judge(
    layers: Sequence[LayerError], tokens: Sequence[TokenError], limits: Limits
) -> dict[str, object]:
    """Return the report's fields that follow from the errors."""
    layers = sorted(layers, key=lambda each: tuple(each.order))
    off = [each for each in layers if limits.share(each) > 1]
    by_phase: dict[str, list[float]] = {}
    for token in tokens:
        by_phase.setdefault(GRAPHS if token.was_replayed else token.phase, []).append(token.logprob)
    means = {phase: fmean(errors) for phase, errors in by_phase.items()}
    graphs = _graphs(tokens, limits)
    findings = [_describe_layer(off, limits)] if off else []
    if graphs and graphs.is_off:
        findings.append(
            f"{'Replayed graphs are off too' if off else 'Only replayed graphs are off'}: their "
            f"hidden states are {_percent(graphs.error)} from the host's, and those of the same "
            f"steps run eagerly {_percent(graphs.eager_error)}. --enforce-eager avoids graphs."
        )
    if not findings and (phases := [x for x, mean in means.items() if mean > limits.mean_error]):
        findings.append(
            f"No single layer is off, but in {_listed(phases)} the logprobs are more than "
            f"{limits.mean_error:g} from the host's on average."
        )
    if not layers:
        findings.append("No layer could be compared, as the two models have none in common.")
    return {
        "ok": not findings,
        "mean_error": fmean(each.logprob for each in tokens),
        "first_layer_off": off[0].layer if off else None,
        "findings": findings,
        "phases": {x: {"tokens": len(by_phase[x]), "mean_error": means[x]} for x in means},
        "graphs": graphs and graphs._asdict(),
        "limits": limits._asdict(),
        "layers": _by_layer(layers, limits),
    }


class _Graphs(NamedTuple):
    is_off: bool
    error: float
    eager_error: float


def _graphs(tokens: Sequence[TokenError], limits: Limits) -> _Graphs | None:
    """Judge the replays by the eager steps, whose distance shows what rounding does here."""
    replayed = [each for each in tokens if each.was_replayed]
    if not replayed:
        return None
    errors, rounding = [x.state for x in replayed], [x.eager_state for x in tokens]
    eager = fmean(x.eager_state for x in replayed)
    allowed = max(_GRAPH_FACTOR * max(eager, fmean(rounding)), limits.median)
    # One batch size's graph may be wrong alone.
    allowed_worst = max(_GRAPH_FACTOR * max(rounding), limits.worst)
    return _Graphs(fmean(errors) > allowed or max(errors) > allowed_worst, fmean(errors), eager)


def _describe_layer(off: Sequence[LayerError], limits: Limits) -> str:
    own = [each for each in off if each.layer == off[0].layer]
    first = max((each for each in own if each.before == off[0].before), key=limits.share)
    phases = [phase for phase in PHASES if any(each.phase == phase for each in own)]
    where = f", in its own code before {first.before}" if first.before else ""
    when = "only in decode" if phases == [DECODE] else f"in {_listed(phases)}"
    others = len({each.layer for each in off}) - 1
    return (
        f"The first layer that is off is {first.layer}{where}, {when}. From the same input, its "
        f"median token is {_percent(first.median)} from the host's and its worst "
        f"{_percent(first.worst)} (allowed: {_percent(limits.median)} and "
        f"{_percent(limits.worst)}). Later layers that are off: {others or 'none'}."
    )


def _by_layer(layers: Sequence[LayerError], limits: Limits) -> list[dict[str, object]]:
    """Return each layer's largest errors in each phase, over its tensors and the workers."""
    groups: dict[tuple[str, str], list[LayerError]] = {}
    for each in layers:
        groups.setdefault((each.layer, each.phase), []).append(each)
    return [
        {
            "name": layer,
            "phase": phase,
            "ok": max(map(limits.share, errors)) <= 1,
            "median_error": max(each.median for each in errors),
            "worst_error": max(each.worst for each in errors),
        }
        for (layer, phase), errors in groups.items()
    ]


def _listed(phases: Iterable[str]) -> str:
    return ", ".join(phases).replace("_", " ")


def _percent(error: float) -> str:
    return "infinitely far" if error >= HUGE / 1000 else f"{error:.1%}"
