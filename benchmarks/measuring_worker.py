"""Our worker, noting how its process grows while it loads. A simulated card's memory counts too."""

import re
from pathlib import Path
from typing import Any

from ascend_overlay.runner.worker import OverlayWorker


def _status_mib(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


class MeasuringWorker(OverlayWorker):
    def load_model(self, **options: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status_mib("VmRSS")
        super().load_model(**options)
        self.held_mib, self.peak_mib = (_status_mib(name) - before for name in ("VmRSS", "VmHWM"))
