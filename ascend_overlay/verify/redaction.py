"""Takes keys, tokens and passwords out of a command line, and out of messages that quote it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ascend_overlay.checks.report import anonymous
from ascend_overlay.plan.command_line import CommandLine

_REMOVED = "<removed>"
_NAME = r"[\w.-]*(?:key|token|secret|password|passwd|credentials?|authorization|headers)(?:_id)?"
_IN_JSON = re.compile(rf'"{_NAME}"\s*:\s*"((?:[^"\\]|\\.)+)"', re.IGNORECASE)
# A login and a query. Each is looked at and not consumed, as one URL may have both.
_IN_URL = re.compile(r"://(?=([^/\s\"]+)@)?(?=[^\s?\"]+\?([^\s\"]+))?")
_ABBREVIATED = ("--api-key", "--hf-token")  # vLLM's parser takes any beginning that is unique


class Redactor:
    def __init__(self, line: CommandLine, reference: str | None = None) -> None:
        self._line = line
        found = *_secrets(line), *_in_urls(reference or "")
        self._secrets = sorted(set(filter(None, found)), key=len, reverse=True)

    def text(self, text: str) -> str:
        """Return a text with no secret of the line, and no name of a user, host or folder."""
        for secret in self._secrets:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _REMOVED, text)
        return anonymous(text)

    def command(self) -> str:
        variables = {name: self.text(value) for name, value in self._line.variables.items()}
        arguments = [self.text(word) for word in self._line.arguments]
        return str(replace(self._line, variables=variables, arguments=arguments))


def _secrets(line: CommandLine) -> Iterator[str]:
    yield from (value for name, value in line.variables.items() if _is_secret(name))
    follows_secret_flag = False
    for word in line.arguments:
        if re.match(r"--?[A-Za-z]", word):
            flag, _, value = word.partition("=")
            if follows_secret_flag := _is_secret(flag):
                yield value
        elif follows_secret_flag:  # --api-key takes several
            yield word
    for word in line.words():
        yield from _IN_JSON.findall(word)
        yield from _in_urls(word)


def _in_urls(word: str) -> Iterator[str]:
    return (part for parts in _IN_URL.findall(word) for part in parts)


def _is_secret(name: str) -> bool:
    is_short = len(name) > 5 and any(x.startswith(name.replace("_", "-")) for x in _ABBREVIATED)
    return is_short or bool(re.fullmatch(_NAME, name, re.IGNORECASE))
