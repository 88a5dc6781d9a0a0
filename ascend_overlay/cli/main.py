"""Parses the command line. Exits 0 when all is well, 1 on failure and 2 on wrong usage."""

import argparse
import gc
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from ascend_overlay import __version__
from ascend_overlay.cli import patches, proxy
from ascend_overlay.errors import OverlayError, print_error
from ascend_overlay.patching.record import OWN_PACKAGE
from ascend_overlay.verify.requests import DEFAULT_CONTEXT, MAX_CONTEXT, MIN_CONTEXT

_RELEASE = "a version, a wheel, or a folder that holds vllm/"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except OverlayError as error:
        print_error(error)
        return 1
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 1
    return status


def _lazily(command: str) -> Callable[[argparse.Namespace], int]:
    return lambda arguments: import_module(f"ascend_overlay.cli.{command}").run(arguments)


def _reading_source(command: str) -> Callable[[argparse.Namespace], int]:
    def run(arguments: argparse.Namespace) -> int:
        # Syntax trees hold no cycles, yet the collector would spend half the time walking them.
        gc.disable()
        status = _lazily(command)(arguments)
        gc.freeze()  # or it would at exit
        return status

    return run


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"give seconds, above 0 and up to 86400, not {text!r}")
    return seconds


def _symbol(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*(:\w+(\.\w+)*)?", text) or len(text) > 500:
        raise argparse.ArgumentTypeError(f"give module:qualname, as in vllm:LLM, not {text!r}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ascend-overlay",
        description="Inspect the overlay. To serve, run: ASCEND_OVERLAY=1 vllm serve MODEL",
    )
    parser.add_argument("--version", action="version", version=f"ascend-overlay {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    listing = commands.add_parser("list-patches", help="the index, and what applies here")
    listing.add_argument("--vllm", metavar="VERSION", help="default: the installed vLLM")
    formats = listing.add_mutually_exclusive_group()
    formats.add_argument("--markdown", action="store_true", help="print PATCHES.md")
    listing.set_defaults(run=patches.list_patches)

    show = commands.add_parser("show", help="one patch in full")
    show.add_argument("id", metavar="ID")
    show.set_defaults(run=patches.show)

    _add_audit_commands(commands)

    doctor = commands.add_parser("doctor", help="can this host serve, and if not, what to do")
    doctor.set_defaults(run=_lazily("doctor"))

    selftest = commands.add_parser(
        "selftest", help="every kernel against its reference, on the chosen device"
    )
    selftest.add_argument(
        "--report",
        type=Path,
        default=Path("ascend-overlay-selftest.json"),
        metavar="FILE",
        help="where to write the report for a bug; default: %(default)s",
    )
    selftest.set_defaults(run=_lazily("selftest"))

    planning = commands.add_parser("plan", help="would a `vllm serve` line start on a chip?")
    _add_plan_arguments(planning)

    verify = commands.add_parser("verify", help="does a model give the host's answers here?")
    _add_verify_arguments(verify)

    proxy.add_arguments(commands.add_parser("proxy", help="the front for prefill/decode serving"))

    _add_timeout(doctor, "a check")
    _add_timeout(selftest, "a kernel")
    _add_timeout(verify, "a start or a step", default=3600)
    for command in formats, show, doctor, selftest, planning, verify:
        _add_json(command)
    return parser


def _add_audit_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    check = commands.add_parser("check", help="would the patches survive a vLLM release?")
    check.add_argument("--vllm", metavar="RELEASE", help=f"{_RELEASE}; default: the installed one")
    check.add_argument(
        "--against", metavar="VERSION", help="the record to compare with; default: the nearest"
    )

    drift = commands.add_parser("drift", help="what became of one symbol between two releases")
    drift.add_argument("symbol", type=_symbol, metavar="SYMBOL", help="module:qualname")
    for flag, name in ("--from", "old"), ("--to", "new"):
        drift.add_argument(flag, dest=name, required=True, metavar="RELEASE", help=_RELEASE)

    probe = commands.add_parser("probe", help="is each patch still needed on the installed vLLM?")
    probe.add_argument("ids", nargs="*", metavar="ID", help="default: every patch")
    probe.add_argument(
        "--patched", action="store_true", help="with the overlay on, where none should be needed"
    )
    probe.set_defaults(run=_lazily("probe"))
    _add_timeout(probe, "a probe")
    _add_json(probe)

    gate = commands.add_parser("gate", help="write the record that admits a vLLM release")
    gate.add_argument("release", metavar="RELEASE", help=_RELEASE)
    gate.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="default: among the package's records, which makes the release supported",
    )
    gate.add_argument(
        "--package", default=OWN_PACKAGE, metavar="NAME", help="whose record; default: %(default)s"
    )

    for name, command in {"check": check, "drift": drift, "gate": gate}.items():
        command.set_defaults(run=_reading_source(name))
        _add_json(command)
        command.add_argument("--offline", action="store_true", help="ask no package index")


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chip", required=True, type=str.lower, choices=("310p", "a2", "a3"))
    parser.add_argument(
        "--memory", type=_gib, metavar="GIB", help="of one device; default: the chip's usual"
    )
    parser.add_argument(
        "--flags-only", action="store_true", help="skip the model, which need not exist"
    )
    parser.add_argument(
        "--architecture", metavar="NAME", help="with --flags-only: as in the model's config.json"
    )
    _add_serve_line(parser, "plan")


def _add_verify_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference", metavar="MODEL", help="the host's checkpoint; for W8A8SC, the W8A8S export"
    )
    parser.add_argument(
        "--context",
        type=_context,
        default=DEFAULT_CONTEXT,
        metavar="TOKENS",
        help="the length of the longest request; default: %(default)s",
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="a new file; default: ascend-overlay-verify.json, or the next free name",
    )
    _add_serve_line(parser, "verify")


def _add_serve_line(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument(
        "words", nargs="+", metavar="WORD", help="after --: [NAME=VALUE ...] vllm serve MODEL ..."
    )
    parser.set_defaults(run=_lazily(command), parser=parser)


def _context(text: str) -> int:
    if not (text.isdecimal() and MIN_CONTEXT <= int(text) <= MAX_CONTEXT):
        raise argparse.ArgumentTypeError(f"give {MIN_CONTEXT} to {MAX_CONTEXT}, not {text!r}")
    return int(text)


def _gib(text: str) -> float:
    try:
        size = float(text)
    except ValueError:
        size = math.nan
    if not 0 < size <= 4096:
        raise argparse.ArgumentTypeError(f"give GiB, above 0 and up to 4096, not {text!r}")
    return size


def _add_timeout(command: argparse.ArgumentParser, step: str, default: int = 180) -> None:
    command.add_argument(
        "--timeout",
        type=_seconds,
        default=default,
        metavar="SECONDS",
        help=f"when {step} counts as hung; default: %(default)s",
    )


def _add_json(command: argparse._ActionsContainer) -> None:
    command.add_argument("--json", action="store_true", help="print JSON and nothing else")
