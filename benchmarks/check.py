"""How long `check` takes on an unpacked release: the installed one."""

import sys
import sysconfig
from pathlib import Path

from benchmarks.startup import median_seconds
from benchmarks.targets import report

TARGET_SECONDS = 3


def main() -> None:
    program = Path(sys.executable).with_name("ascend-overlay")
    seconds = median_seconds(program, "check", "--vllm", sysconfig.get_path("purelib"), runs=5)
    report("check", f"{seconds:.2f} s", f"under {TARGET_SECONDS} s", seconds < TARGET_SECONDS)


if __name__ == "__main__":
    main()
