"""Provides the overlay's logger, a child of vLLM's so that it follows vLLM's format and level."""

import logging

logger = logging.getLogger("vllm.ascend_overlay")
