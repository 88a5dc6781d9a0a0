import pytest

from tests.support.checkpoints import checkpoint, export, quantized  # noqa: F401
from tests.support.drivers import drivers


@pytest.fixture(scope="session")
def driver():
    with drivers() as start:
        yield start
