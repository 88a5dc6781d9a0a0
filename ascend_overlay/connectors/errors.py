"""How a transfer goes wrong."""

import logging

logger = logging.getLogger("vllm.ascend_overlay.connectors")

CANCELLED = "the request ended first"  # which is nobody's failure


class TransferError(Exception):
    """Fails one transfer, and never the engine. The message completes "it failed, as ..."."""


def describe(error: BaseException) -> str:
    if not isinstance(error, TransferError):
        logger.error("A KV transfer met an unexpected error.", exc_info=error)
        return repr(error)
    return str(error)
