"""Our worker, keeping the warnings that it logs."""

import logging

from ascend_overlay.logger import logger
from ascend_overlay.runner.worker import OverlayWorker


class LoggingWorker(OverlayWorker):
    def init_device(self):
        self.warnings = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.warnings.append(record.getMessage())
        logger.addHandler(handler)
        super().init_device()
