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
ROUNDS = 5
LONG_ROUNDS = 3
OFF = {"ASCEND_OVERLAY": "0"}
# In one process, as two processes' times differ by more than 3% on their own.
_ONE_AFTER_THE_OTHER = """
import os, time
start = time.perf_counter()
import vllm
imported = time.perf_counter()
os.environ["ASCEND_OVERLAY"] = "1"
import ascend_overlay.hook
ascend_overlay.hook.install()
print(imported - start, time.perf_counter() - imported, flush=True)
os._exit(0)
"""


def compile_as_an_installer_does() -> None:
    for folder in "", "patches", "version_gates":  # it does not follow the links to these two
        compileall.compile_dir(f"{ascend_overlay.__path__[0]}/{folder}", quiet=1)


def _python(code: str, env: dict[str, str]) -> str:
    whole = os.environ | LOOPBACK_ONLY | env
    done = subprocess.run([sys.executable, "-c", code], env=whole, capture_output=True, check=True)
    return done.stdout.decode()


def _bare_seconds(env: dict[str, str]) -> float:
    start = time.perf_counter()
    _python("", env)
    return time.perf_counter() - start


def _processor_seconds_at_once(code: str, *envs: dict[str, str]) -> list[float]:
    """At once, so that a change in the machine's load meets them all."""
    command = [sys.executable, "-c", f"{code}; import os; os._exit(0)"]
    quiet = os.environ | LOOPBACK_ONLY | {"VLLM_LOGGING_LEVEL": "CRITICAL"}
    pids = [os.posix_spawn(sys.executable, command, quiet | env) for env in envs]
    ends = [os.wait4(pid, 0) for pid in pids]
    if any(status for _, status, _ in ends):
        raise RuntimeError(f"`{code}` failed")
    return [usage.ru_utime + usage.ru_stime for _, _, usage in ends]


def _report_share(statement: str, times: list[list[float]]) -> None:
    """Each pair of times is stock vLLM's, and what the overlay adds."""
    shares = [added / stock for stock, added in times]
    share, stock = statistics.median(shares), statistics.median(x[0] for x in times)
    text = f"{share:.1%} ({min(shares):.1%} to {max(shares):.1%}) of {stock:.1f} s"
    report(f"added to `{statement}`", text, "under 3%", share < 0.03)


def main() -> None:
    on = overlay_on(device_parser(__doc__).parse_args().device)
    compile_as_an_installer_does()
    pairs = (_bare_seconds(on) - _bare_seconds(OFF) for _ in range(BARE_RUNS))
    added = 1e3 * statistics.median(pairs)
    report("added to a bare Python", f"{added:.2f} ms", "under 2 ms", added < 2)

    runs = (_python(_ONE_AFTER_THE_OTHER, on | OFF) for _ in range(ROUNDS))
    _report_share("import vllm", [[float(word) for word in run.split()[-2:]] for run in runs])
    # Switching on after this one would search thousands of modules, as no real start does.
    statement = "from vllm import LLM"
    both = (_processor_seconds_at_once(statement, on, OFF) for _ in range(LONG_ROUNDS))
    _report_share(statement, [[stock, ours - stock] for ours, stock in both])


if __name__ == "__main__":
    main()
