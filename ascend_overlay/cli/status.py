"""Shows the progress of a long command, on standard error."""

import sys

from rich.console import Console


def print_status(line: str) -> None:
    """Print a line of progress. On a terminal it replaces the last one."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line[: Console(stderr=True).width - 1]}", end="", file=sys.stderr)
    elif line:
        print(line, file=sys.stderr)
    sys.stderr.flush()
