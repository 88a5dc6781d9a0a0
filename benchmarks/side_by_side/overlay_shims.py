"""Lets the overlay start on a card whose kernels do nothing. No shim runs in a timed step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any
from unittest import mock

from tests.real_torch_npu.cann import switch_on

OPTIONS: dict[str, Any] = {}


def load(chip: str) -> None:
    """Import what an engine needs."""
    from tests.support import offline

    offline.import_what_workers_need()


@contextmanager
def starting(warnings: list[str]) -> Iterator[None]:
    """Pass every start-up trial, and add to `warnings` whatever the overlay gives up on."""
    from ascend_overlay.logger import logger

    switch_on("downloads_zeros")  # or a stale NaN would fail a request
    log = BufferingHandler(capacity=1000)
    log.setLevel(logging.WARNING)
    logger.addHandler(log)
    with (
        mock.patch("ascend_overlay.devices.verification.confirm._find_fault", return_value=None),
        mock.patch("torch.allclose", _agree),
        mock.patch("torch.equal", _agree),
    ):
        yield
    warnings += [record.getMessage() for record in log.buffer]


def _agree(*args: Any, **kwargs: Any) -> bool:
    return True  # a Mock would fail in torch.compile, which reads the names of torch's functions
