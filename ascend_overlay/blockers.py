"""Gathers the reasons against a start, so that the user gets all of them at once."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ascend_overlay.errors import OverlayError

# A flag, `--flag.key` within a flag's JSON, or a variable. None leaves it out.
Edits = Mapping[str, str | None]


@dataclass(frozen=True)
class Blocker:
    """One reason why a command line does not start."""

    what: str  # a flag, a variable or a model
    why: str
    fix: str
    edits: Edits = field(default_factory=dict)  # that remove it. Empty if the user must decide.

    def __str__(self) -> str:
        return f"{self.why} {self.fix}".strip()


@dataclass(frozen=True)
class Ignored:
    """A setting that has no effect."""

    what: str
    why: str
    fix: str = "Leave it out."
    status: str | None = None  # for a setting of vllm-ascend: how the overlay stands to its feature


class Refusal(OverlayError):
    """A start-up error that holds its reasons, those without edits first."""

    blockers: Sequence[Blocker] = ()

    @classmethod
    def of(cls, *blockers: Blocker) -> "Refusal":
        ordered = in_order(blockers)
        numbered = " ".join(f"({number}) {each}" for number, each in enumerate(ordered, 1))
        error = cls(f"{len(ordered)} reasons: {numbered}" if ordered[1:] else str(ordered[0]))
        error.blockers = ordered
        return error


def in_order(blockers: Iterable[Blocker]) -> list[Blocker]:
    """Return the distinct blockers, with those that no edit removes first."""
    distinct = {str(each): each for each in blockers}
    return sorted(distinct.values(), key=lambda each: bool(each.edits))


def blockers_of(error: Exception, what: str, edits: Edits | None = None) -> Sequence[Blocker]:
    """Return an error's reasons. `what` and `edits` are for an error that has only a message."""
    if isinstance(error, Refusal):
        return error.blockers
    if not isinstance(error, OverlayError):
        why, fix = f"vLLM refuses it: {_message(error)}.", "Correct what it names."
    elif error.fix:
        why, fix = error.problem, error.fix
    else:  # our messages say what was found, and from the second sentence on what to do
        why, fix, *_ = *re.split(r"(?<=\.) (?=[A-Z])", str(error), maxsplit=1), ""
    return [Blocker(what, why, fix, edits or {})]


def _message(error: Exception) -> str:
    """Return one line, without pydantic's dump of the input."""
    text = str(error.args[0] if isinstance(error, KeyError) else error)
    text = re.sub(r"\[type=\w+, input_value=.*|For further information visit \S+", "", text)
    return " ".join(text.split()).rstrip(".")


class Blockers(list[Blocker]):
    """The blockers that have been found so far."""

    @contextmanager
    def about(self, what: str, edits: Edits | None = None) -> Iterator[None]:
        """Keep the start-up error that the block raises, and go on after the block."""
        try:
            yield
        except OverlayError as error:
            self.extend(blockers_of(error, what, edits))

    def refusal(self) -> Refusal:
        return Refusal.of(*self)

    def refuse_if_any(self) -> None:
        if self:
            raise self.refusal() from None


@contextmanager
def all_at_once() -> Iterator[Blockers]:
    """Yield a list for blockers, and raise one Refusal at the end if it holds any."""
    found = Blockers()
    try:
        yield found
    except Exception:
        found.refuse_if_any()  # a later check may take for granted what an earlier one refused
        raise
    found.refuse_if_any()


def unsupported(flag: str, value: object = None, fix: str = "Start without it.") -> Blocker:
    """Return the blocker for a flag that has to be left out."""
    given = flag if value is None else f"{flag} {value}"
    return Blocker(flag, f"Not supported yet: {given}.", fix, {flag: None})
