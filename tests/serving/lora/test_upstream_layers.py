"""vLLM's own tests of its LoRA layers, from its sdist, with the overlay's platform and wrapper."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from unittest import mock

import pytest
from packaging.version import Version

from tests.support.vllm_sdist import sdist_folder

_VOCABULARY = "test_embeddings or test_lm_head"
# By name: what to select, and the fewest tests and products of the wrapper that this makes.
PARTS = {
    # A layer of one part, and a fused one.
    "two": ("parallel[True-cpu-False-row-2] or packed[True-cpu-False-3-2]", 2, 4),
    "linear": (f"not ({_VOCABULARY})", 80, 75),
    "vocabulary": (_VOCABULARY, 60, 0),  # which runs what the wrapper inherits
}


class _Plugin:
    """Stands in for vLLM's conftest files, which import much that is not installed."""

    def __init__(self):
        self.outcomes = {}

    def pytest_collection_modifyitems(self, items):
        from ascend_overlay.runner.lora.punica import MaskedPunicaWrapper

        module = items[0].getparent(pytest.Module)
        module.own_markers.clear()  # it skips itself on every platform but vLLM's own
        module.obj.check_punica_wrapper = lambda wrapper: type(wrapper) is MaskedPunicaWrapper
        items[:] = [item for item in items if not _takes_cuda(item)]
        # As written they take half an hour on a CPU, as their reference multiplies row by row.
        # Every case keeps its tolerance, with one seed for two and fewer rows.
        module.obj.NUM_RANDOM_SEEDS, create = 1, module.obj.create_random_inputs
        module.obj.create_random_inputs = lambda num_inputs, **others: create(
            num_inputs=max(num_inputs // 4, min(num_inputs, 8)), **others
        )

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome

    def pytest_runtest_logfinish(self):
        gc.collect()  # the drivers collect seldom, and a test leaves up to a gigabyte in cycles

    @pytest.fixture
    def reset_default_device(self):
        import torch

        yield
        torch.set_default_device(None)

    @pytest.fixture
    def default_vllm_config(self):
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.platforms import current_platform

        with mock.patch.object(type(current_platform), "check_and_update_config"):  # of no model
            config = VllmConfig()
        with set_current_vllm_config(config):
            yield config

    @pytest.fixture
    def dist_init(self, default_vllm_config, tmp_path):
        from vllm import distributed

        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def _takes_cuda(item):
    return any("CUDA" in mark.kwargs["reason"] for mark in item.iter_markers("skipif"))


def _run(words):
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.runner.lora.punica import MaskedPunicaWrapper

    current_device().open(0)
    plugin, real, calls = _Plugin(), MaskedPunicaWrapper.add_lora_linear, []
    MaskedPunicaWrapper.add_lora_linear = lambda *args: calls.append(real(*args))
    return int(pytest.main(words, plugins=[plugin])), plugin.outcomes, len(calls)


def _run_in_fork(words):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(_run, words).result()


@pytest.mark.parametrize(
    "part", [pytest.param(x, marks=() if x == "two" else pytest.mark.full) for x in PARTS]
)
def test_vllms_own_layer_tests_pass_unskipped(driver, tmp_path, part):
    selected, least_tests, least_calls = PARTS[part]
    folder = sdist_folder(Version(metadata.version("vllm")).public, "tests/lora")
    (tmp_path / "pytest.ini").write_text("[pytest]\n")  # keeps this project's options out
    words = [f"{folder}/test_layers.py", "-k", selected, "-v", "--tb=short", "--noconftest"]
    words += "--disable-warnings", "-p", "no:cacheprovider", "-c", f"{tmp_path}/pytest.ini"
    words += f"--rootdir={folder}", f"--basetemp={tmp_path}/child"
    status, outcomes, calls = driver("cpu")(_run_in_fork, words)
    assert (status, set(outcomes.values())) == (0, {"passed"})
    assert len(outcomes) >= least_tests
    assert calls >= least_calls
