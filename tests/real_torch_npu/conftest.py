from contextlib import ExitStack
from functools import cache

import pytest

from tests.real_torch_npu.hosts import host
from tests.support.models import tiny_model
from tests.support.processes import overlay_on
from tests.support.real_torch_npu import stand_in_cann, without_cann


@pytest.fixture(scope="package", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """The outcome of the workaround's trial is remembered there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        tiny_model(name).bfloat16().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="package")
def start_host(tmp_path_factory):
    with ExitStack() as hosts:
        yield lambda env: hosts.enter_context(host(env, tmp_path_factory.mktemp("host") / "log"))


@pytest.fixture(scope="package")
def with_card(start_host):
    """By chip, the real torch-npu over the stand-in CANN."""
    return cache(lambda chip: start_host(overlay_on("auto", **stand_in_cann(chip))))


@pytest.fixture(scope="package")
def with_no_cann(start_host):
    """By device, a host where torch-npu is installed and cannot load."""
    return cache(lambda device: start_host(overlay_on(device, **without_cann())))
