"""Today's connectors work with those of the last release, so servers can be upgraded one by one."""

import atexit
import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.connectors.asking import fresh
from tests.support.agreement import assert_agrees
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.engines import disaggregate
from tests.support.processes import ROOT, child, overlay_on

RELEASED = "cfce4d3"
MODEL = "qwen3.5"  # it has both attention blocks and recurrent states


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Yield the `call` of an interpreter that runs the released code, in this environment."""
    folder = tmp_path_factory.mktemp("released")
    command = ["git", "archive", RELEASED, "ascend_overlay", "patches", "version_gates"]
    archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    with child(overlay_on("cpu", PYTHONPATH=str(folder))) as call:
        assert call(_connectors_folder).is_relative_to(folder)
        call(_exit_quickly)
        yield call


def _exit_quickly():
    atexit.register(os._exit, 0)  # unloading torch and vLLM takes seconds


def _connectors_folder():
    import ascend_overlay.connectors

    return Path(ascend_overlay.connectors.__file__).parent


@pytest.mark.parametrize("name", [PULL, PUSH])
def test_either_side_of_a_pair_may_be_the_released_one(deployment, checkpoint, released, name):
    model = checkpoint(MODEL)
    old, new = (deployment.engine(d, model, connector(name, "both")) for d in (released, "cpu"))
    for prefiller, decoder in (old, new), (new, old):
        answers = disaggregate(name, [prefiller], [decoder], fresh(300), 4)
        assert decoder.loaded_tokens() == 299
        assert decoder.metric("ascend_kv_transfer_failures") == 0
        assert_agrees(model, answers, exact=True)


def test_each_reads_the_pool_that_the_other_wrote(deployment, checkpoint, released):
    model, env = checkpoint(MODEL), deployment.master().env
    old, new = (
        deployment.engine(each, model, connector(POOL, "both"), env=env, block_size=128)
        for each in (released, "cpu")
    )
    for writer, reader in (old, new), (new, old):
        prompts = fresh(257)
        writer.generate(prompts, 1)
        answers = reader.generate(prompts, 4)
        assert reader.loaded_tokens() == 256
        assert reader.metric("ascend_kv_pool_failures") == 0  # or it would have recomputed
        assert_agrees(model, answers, exact=True)
