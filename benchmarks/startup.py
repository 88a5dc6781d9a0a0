"""How long `list-patches` takes, beside a Python that does nothing."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.imports import compile_as_an_installer_does
from benchmarks.targets import report

TARGET_SECONDS = 0.5


def median_seconds(*command: str | Path, runs: int = 15) -> float:
    compile_as_an_installer_does()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    bare = median_seconds(sys.executable, "-c", "")
    listing = median_seconds(Path(sys.executable).with_name("ascend-overlay"), "list-patches")
    found = f"{listing:.2f} s, {listing / bare:.0f} times a bare Python start"
    report("list-patches", found, f"under {TARGET_SECONDS} s", listing < TARGET_SECONDS)


if __name__ == "__main__":
    main()
