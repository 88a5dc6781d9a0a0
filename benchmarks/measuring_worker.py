"""Our worker, noting how its process grows while it loads. A simulated card's memory counts too."""

import ctypes
import re
from pathlib import Path
from typing import Any

from ascend_overlay.runner.worker import OverlayWorker


def _status_mib(field: str) -> float:
    ctypes.CDLL(None).malloc_trim(0)  # so that memory which is freed does not count
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


class MeasuringWorker(OverlayWorker):
    def load_model(self, **options: Any) -> None:
        before = _status_mib("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        super().load_model(**options)
        self.held_mib, self.peak_mib = (_status_mib(name) - before for name in ("VmRSS", "VmHWM"))
