from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.models import SMOLLM2, tiny_model
from tests.support.pooling import POOLING, save_pooling_model
from tests.support.processes import child, overlay_on
from tests.support.vision import VISION, save_vision_model


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    @cache
    def save(name):
        if name == "smollm2":
            return SMOLLM2
        folder = tmp_path_factory.mktemp(name)
        if name in VISION:
            save_vision_model(name, folder)
        elif name in POOLING:
            save_pooling_model(name, folder)
        else:  # in bfloat16, as real ones are
            tiny_model(name).bfloat16().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="package")
def driver():
    """One interpreter for each environment. Engines fork from it, which saves importing vLLM."""
    with ExitStack() as children:

        @cache
        def start(device, **variables):
            variables |= {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}  # for `in_worker`
            return children.enter_context(child(overlay_on(device, **variables)))

        yield start
