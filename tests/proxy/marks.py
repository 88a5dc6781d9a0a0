"""Marks for tests of one protocol. Other tests run with both."""

import pytest

pull_only = pytest.mark.parametrize("layerwise", [False], ids=["pull"])
layerwise_only = pytest.mark.parametrize("layerwise", [True], ids=["layerwise"])
