from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.exports import BY_THE_TOOL, build_from_the_format, export_by_the_tool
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
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")

    def make(name):
        if not (folder / name).exists():
            export_by_the_tool(folder) if name in BY_THE_TOOL else build_from_the_format(
                name, folder
            )
        return folder / name

    return make


@pytest.fixture(scope="package")
def driver():
    """One interpreter for each environment. Engines fork from it, which saves importing vLLM."""
    with ExitStack() as children:

        @cache
        def start(device, **variables):
            variables |= {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}  # for `in_worker`
            return children.enter_context(child(overlay_on(device, **variables)))

        yield start
