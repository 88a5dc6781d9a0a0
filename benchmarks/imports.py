"""What the overlay adds to importing vLLM, and to a Python that never imports it."""

import compileall
import os
import statistics
import subprocess
import sys
import time

import ascend_overlay
from benchmarks.engines import device_parser
from benchmarks.targets import report
from tests.support.processes import LOOPBACK_ONLY, overlay_on

BARE_RUNS = 300
ROUNDS = 7
OFF = {"ASCEND_OVERLAY": "0"}


def compile_as_an_installer_does() -> None:
    for folder in "", "patches", "version_gates":  # it does not follow the links to these two
        compileall.compile_dir(f"{ascend_overlay.__path__[0]}/{folder}", quiet=1)


def _start(code: str, env: dict[str, str]) -> int:
    whole = os.environ | LOOPBACK_ONLY | env | {"VLLM_LOGGING_LEVEL": "ERROR"}
    return os.posix_spawn(sys.executable, [sys.executable, "-c", code], whole)


def _processor_seconds(pid: int) -> float:
    _, status, usage = os.wait4(pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, "python")
    return usage.ru_utime + usage.ru_stime


def _bare_seconds(env: dict[str, str]) -> float:
    start = time.perf_counter()
    _processor_seconds(_start("", env))
    return time.perf_counter() - start


def main() -> None:
    on = overlay_on(device_parser(__doc__).parse_args().device)
    compile_as_an_installer_does()
    added = 1e3 * statistics.median(
        _bare_seconds(on) - _bare_seconds(OFF) for _ in range(BARE_RUNS)
    )
    report("added to a bare Python", f"{added:.2f} ms", "under 2 ms", added < 2)
    for statement in "import vllm", "from vllm import LLM":
        shares = []
        for _ in range(ROUNDS):
            # Both at once and by processor time, as the machine's load swings by more than 3%.
            pair = [_start(f"{statement}; import os; os._exit(0)", env) for env in (on, OFF)]
            with_it, without = map(_processor_seconds, pair)
            shares.append(with_it / without - 1)
        share = statistics.median(shares)
        text = f"{share:.1%} ({min(shares):.1%} to {max(shares):.1%}) of {without:.1f} s"
        report(f"added to `{statement}`", text, "under 3%", share < 0.03)


if __name__ == "__main__":
    main()
