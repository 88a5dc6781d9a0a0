"""How long `check` takes on an unpacked release: the installed one."""

import sys
import sysconfig
from pathlib import Path

from benchmarks.startup import RUNS, median_seconds

TARGET_SECONDS = 3


def main() -> None:
    program = Path(sys.executable).with_name("ascend-overlay")
    seconds = median_seconds(program, "check", "--vllm", sysconfig.get_path("purelib"))
    print(f"check: {seconds:.2f} s (target: under {TARGET_SECONDS} s); median of {RUNS}")


if __name__ == "__main__":
    main()
