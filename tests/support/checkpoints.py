"""Fixtures that make each tiny model once."""

from functools import cache

import pytest

from tests.support import deepseek_v4_exports, formats, gemma
from tests.support.exports import BY_THE_TOOL, build_from_the_format, export_by_the_tool
from tests.support.models import COMMON, SMOLLM2, tiny_model, unsettle
from tests.support.pooling import POOLING, save_pooling_model
from tests.support.vision import VISION, save_vision_model


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @cache
    def save(name):
        if name == "smollm2":
            return SMOLLM2
        folder = tmp_path_factory.mktemp(name)
        if name in VISION:
            save_vision_model(name, folder)
        elif name in gemma.WITH_PICTURES:
            model = gemma.sharpen(unsettle(gemma.build_with_pictures(name, COMMON)))
            gemma.save_with_pictures(model.bfloat16(), folder)
        elif name in POOLING:
            save_pooling_model(name, folder)
        else:  # in bfloat16, as real ones are
            tiny_model(name).bfloat16().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")

    def make(name):
        if (folder / name).exists():
            pass
        elif name in BY_THE_TOOL:
            export_by_the_tool(folder)
        elif name in deepseek_v4_exports.NAMES:
            deepseek_v4_exports.build(name, folder)
        else:
            build_from_the_format(name, folder)
        return folder / name

    return make


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """Gives one tiny model in each recipe of `formats`, or for None in floats."""
    folder = tmp_path_factory.mktemp("formats")

    @cache
    def make(recipe):
        if recipe is None:
            return formats.save_floats(folder / "floats")
        return formats.quantize(make(None), folder / recipe, recipe)

    return make
