from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.checkpoints import checkpoint, export  # noqa: F401
from tests.support.processes import child, overlay_on


@pytest.fixture(scope="package")
def driver():
    """One interpreter for each environment. Engines fork from it, which saves importing vLLM."""
    with ExitStack() as children:

        @cache
        def start(device, **variables):
            variables |= {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}  # for `in_worker`
            return children.enter_context(child(overlay_on(device, **variables)))

        yield start
