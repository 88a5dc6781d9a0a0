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
OFF = {"ASCEND_OVERLAY": "0"}
# In one process, as two processes' times differ by more than 3% on their own.
_ONE_AFTER_THE_OTHER = """
import os, time
start = time.perf_counter()
{}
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


def main() -> None:
    on = overlay_on(device_parser(__doc__).parse_args().device)
    compile_as_an_installer_does()
    pairs = (_bare_seconds(on) - _bare_seconds(OFF) for _ in range(BARE_RUNS))
    added = 1e3 * statistics.median(pairs)
    report("added to a bare Python", f"{added:.2f} ms", "under 2 ms", added < 2)
    for statement in "import vllm", "from vllm import LLM":
        runs = [_python(_ONE_AFTER_THE_OTHER.format(statement), on | OFF) for _ in range(ROUNDS)]
        times = [[float(word) for word in run.split()[-2:]] for run in runs]
        stock, ours = map(statistics.median, zip(*times, strict=True))
        share = statistics.median(second / first for first, second in times)
        text = f"{share:.1%}, {1e3 * ours:.0f} ms on {stock:.1f} s"
        report(f"added to `{statement}`", text, "under 3%", share < 0.03)


if __name__ == "__main__":
    main()
