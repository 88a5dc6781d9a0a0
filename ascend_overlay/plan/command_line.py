"""Holds a `vllm serve` command line as the user spelled it, and edits it."""

import json
import re
import shlex
from argparse import Action
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import PurePath

from ascend_overlay.blockers import Edits

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_VARIABLE = re.compile(r"\$\{\w+:\?\}")  # which the shell requires, and fills in
_FLAG = re.compile(r"--?[A-Za-z]")  # and no negative number


@dataclass(frozen=True)
class CommandLine:
    variables: Mapping[str, str]  # that are assigned before the command
    arguments: Sequence[str]  # after `vllm serve`

    @classmethod
    def read(cls, words: Sequence[str]) -> "CommandLine":
        """Split `[NAME=VALUE ...] vllm serve ARGUMENTS`, or raise ValueError."""
        assignments = list(takewhile(_ASSIGNMENT.match, words))
        program, command, *_ = *words[len(assignments) :], "", ""
        if (PurePath(program).name, command) != ("vllm", "serve"):
            raise ValueError("after --, give [NAME=VALUE ...] vllm serve MODEL [FLAGS ...]")
        variables = dict(each.split("=", 1) for each in assignments)
        return cls(variables, words[len(assignments) + 2 :])

    def words(self) -> list[str]:
        return [*map("=".join, self.variables.items()), "vllm", "serve", *self.arguments]

    def __str__(self) -> str:
        assignments = (f"{name}={shlex.quote(value)}" for name, value in self.variables.items())
        arguments = (f'"{x}"' if _VARIABLE.fullmatch(x) else shlex.quote(x) for x in self.arguments)
        return " ".join([*assignments, "vllm", "serve", *arguments])


class Editor:
    """Edits command lines, in whichever of vLLM's spellings they have a flag."""

    def __init__(self, actions: Mapping[str, Action]) -> None:
        """`actions` has an entry for each spelling, such as `-tp` and `--no-enforce-eager`."""
        self._flags = {flag: action.dest for flag, action in actions.items()}
        self._nargs = {action.dest: action.nargs for action in actions.values()}

    def destination(self, word: str) -> str:
        """Return a name that all spellings of a word's flag share."""
        name = re.split("[.=]", word)[0].replace("_", "-")
        abbreviated = {value for flag, value in self._flags.items() if flag.startswith(name)}
        return self._flags.get(name) or (abbreviated.pop() if len(abbreviated) == 1 else name)

    def by_flag(self, arguments: Sequence[str]) -> dict[str, list[str]]:
        """Return the words of each flag, and under "" those of no flag."""
        words: dict[str, list[str]] = {}
        for part in self._parts(arguments):
            words.setdefault(self._destination_of(part), []).extend(part)
        return words

    def edited(self, line: CommandLine, edits: Edits) -> CommandLine:
        variables, parts = dict(line.variables), self._parts(line.arguments)
        for name, value in edits.items():
            if not name.startswith("-"):
                variables[name] = value or ""
                continue
            target, key = self.destination(name), _key(name).partition(".")[2]
            parts = [
                kept
                for part in parts
                if (kept := _without(part, key) if self._destination_of(part) == target else part)
            ]
            if value is not None:
                parts.append([name, value])
        return replace(line, variables=variables, arguments=[x for part in parts for x in part])

    def _destination_of(self, part: Sequence[str]) -> str:
        return self.destination(part[0]) if _FLAG.match(part[0]) else ""

    def _parts(self, arguments: Sequence[str]) -> list[list[str]]:
        """Return each flag with its values. The model may stand anywhere, and is a part alone."""
        parts: list[list[str]] = []
        for word in arguments:
            if not parts or _FLAG.match(word) or self._is_whole(parts[-1]):
                parts.append([])
            parts[-1].append(word)
        return parts

    def _is_whole(self, part: Sequence[str]) -> bool:
        nargs = self._nargs.get(self._destination_of(part), "*")
        return "=" in part[0] or len(part) - 1 == (1 if nargs is None else nargs)


def _without(part: list[str], key: str) -> list[str]:
    """Return what is left of a flag and its value without a key of its JSON. With "", nothing."""
    flag, *values = *part[0].split("=", 1), *part[1:]
    _, *path = _key(flag).split(".")
    if not key or path[:1] == [key]:
        return []
    try:
        given = {} if path else json.loads(values[0])
        rest = {name: value for name, value in given.items() if _key(name) != key}
    except (AttributeError, IndexError, ValueError):  # it is no JSON object
        return part
    if rest == given:
        return part
    return [flag, json.dumps(rest)] if rest else []


def _key(text: str) -> str:
    return text.replace("-", "_")
