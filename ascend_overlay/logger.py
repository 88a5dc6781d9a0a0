"""Provides the overlay's logger, a child of vLLM's so that it follows vLLM's format and level."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("vllm.ascend_overlay")


@contextmanager
def without_cast_warnings() -> Iterator[None]:
    """Silence vLLM's warning about the dtype of each loaded tensor.

    vLLM has already warned once that the checkpoint is converted.
    """
    loader = logging.getLogger("vllm.model_executor.models.utils")

    def is_other_message(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Attempted to load weight %s with dtype")

    loader.addFilter(is_other_message)
    try:
        yield
    finally:
        loader.removeFilter(is_other_message)
