from functools import cache

import pytest

from tests.serving.lora.adapters import RECIPES, make_adapter


@pytest.fixture(scope="session")
def adapter(checkpoint, tmp_path_factory):
    """Gives an adapter of one of RECIPES for a tiny model."""

    @cache
    def make(model, recipe):
        return make_adapter(checkpoint(model), tmp_path_factory.mktemp(recipe), **RECIPES[recipe])

    return make
