from contextlib import contextmanager

import pytest

from tests.connectors.pairs import pair, pair_of  # noqa: F401
from tests.support.checkpoints import checkpoint, export  # noqa: F401
from tests.support.deployment import Deployment, interpreters
from tests.support.network import require_isolation

_running = []


@pytest.fixture(scope="session", autouse=True)
def _only_loopback():
    require_isolation()


@pytest.fixture(scope="session")
def deploy(tmp_path_factory):
    """For fixtures that share servers between tests."""
    with interpreters() as interpreter:

        @contextmanager
        def start():
            with Deployment(interpreter, tmp_path_factory.mktemp("servers")) as deployment:
                _running.append(deployment)
                try:
                    yield deployment
                finally:
                    _running.remove(deployment)

        yield start


@pytest.fixture
def deployment(deploy):
    with deploy() as own:
        yield own


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except BaseException:
        for each in _running:
            each.print_logs()
        raise
