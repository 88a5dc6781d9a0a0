"""Parses a command line with vLLM's own parser, and names every flag that it rejects."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from typing import NoReturn

from vllm.entrypoints.common import cli_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ascend_overlay.blockers import Blocker, blockers_of
from ascend_overlay.errors import nearest
from ascend_overlay.plan.command_line import CommandLine, Editor

_WHOLE_LINE = "vllm serve"


class _Raising(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class _Parser(FlexibleArgumentParser, _Raising):
    """Is vLLM's parser, with its hints, but raises where that would exit."""


class ServeParser:
    def __init__(self) -> None:
        self._parser = _Parser(prog="vllm")
        serve = self._parser.add_subparsers(dest="subparser").add_parser("serve", add_help=False)
        actions = cli_args.make_arg_parser(serve)._option_string_actions
        self._flags = {flag: action.dest for flag, action in actions.items()}
        self.editor = Editor(actions)

    def with_config_file(self, line: CommandLine) -> CommandLine:
        """Return the line with the flags of its --config file in that flag's place."""
        if "--config" not in line.arguments:
            return line
        _, *arguments = self._parser._pull_args_from_config(["serve", *line.arguments])
        return replace(line, arguments=arguments)

    def parse(self, arguments: Sequence[str]) -> tuple[Namespace | None, list[Blocker]]:
        """Return what the flags that vLLM takes come to, if anything, and what it rejects."""
        try:
            return self._parse(arguments), []
        except Exception:  # a flag's type may raise anything
            words = self.editor.by_flag(arguments)
        taken, blockers = words.pop("", []), list[Blocker]()
        for each in words.values():
            try:
                self._parse(each if "--model" in each[0].split("=") else ["MODEL", *each])
                taken += each
            except Exception as error:
                blockers.append(self._rejected(each[0], error))
        try:
            return self._parse(taken), blockers
        except Exception as error:
            return None, [*blockers, *blockers_of(error, _WHOLE_LINE)]

    def _parse(self, arguments: Sequence[str]) -> Namespace:
        parsed: Namespace = self._parser.parse_args(["serve", *arguments])
        parsed.model = parsed.model_tag or parsed.model
        return parsed

    def _rejected(self, word: str, error: Exception) -> Blocker:
        flag = word.partition("=")[0].partition(".")[0]
        (blocker,) = blockers_of(error, flag)
        if self.editor.destination(flag) in self._flags.values():
            return blocker
        if hint := nearest(flag.replace("_", "-"), self._flags, cutoff=0.9):
            return replace(blocker, fix=hint.strip())
        if "Hint:" in blocker.why:  # vLLM names what has taken its place
            return blocker
        return replace(blocker, fix="Leave it out.", edits={flag: None})


@cache
def serve_parser() -> ServeParser:
    return ServeParser()


def front_end_blockers(parsed: Namespace) -> Iterator[Blocker]:
    """Yield what vLLM's API server refuses before it makes an engine."""
    checks = [cli_args.validate_parsed_serve_args]
    # A plugin adds its parsers once it is imported, which would run the user's code.
    if not (parsed.tool_parser_plugin or parsed.reasoning_parser_plugin):
        checks.append(cli_args.validate_api_server_args)
    if parsed.reasoning_parser:  # which vLLM would look for only once it has the model
        parsed.structured_outputs_config = copy(parsed.structured_outputs_config)
        parsed.structured_outputs_config.reasoning_parser = parsed.reasoning_parser
    for check in checks:
        try:
            check(parsed)
        except (KeyError, TypeError, ValueError) as error:
            yield from blockers_of(error, _WHOLE_LINE)
    if parsed.headless and parsed.api_server_count:
        flag = "--api-server-count"
        yield Blocker(flag, f"vLLM refuses {flag} with --headless.", "Leave it out.", {flag: None})
