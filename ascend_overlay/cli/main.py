"""Parses the command line. Exits 0 when all is well, 1 on failure and 2 on wrong usage."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from ascend_overlay import __version__
from ascend_overlay.cli import gate, patches, proxy
from ascend_overlay.errors import OverlayError, print_error
from ascend_overlay.version_gates.records import RECORDS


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


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"give seconds, above 0 and up to 86400, not {text!r}")
    return seconds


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

    generate = commands.add_parser("gate", help="write the record that admits a vLLM release")
    generate.add_argument(
        "release", metavar="RELEASE", help="a version, a wheel, or a folder that holds vllm/"
    )
    generate.add_argument(
        "--output",
        type=Path,
        default=RECORDS,
        metavar="FOLDER",
        help="default: among the overlay's own records, which makes the release supported",
    )
    generate.set_defaults(run=gate.run)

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

    proxy.add_arguments(commands.add_parser("proxy", help="the front for prefill/decode serving"))

    for waiting, step in (doctor, "a check"), (selftest, "a kernel"):
        waiting.add_argument(
            "--timeout",
            type=_seconds,
            default=180,
            metavar="SECONDS",
            help=f"when {step} counts as hung; default: %(default)s",
        )
    for command in formats, show, generate, doctor, selftest:
        command.add_argument("--json", action="store_true", help="print JSON and nothing else")
    return parser
