"""A pytest plugin that runs vLLM's tests of its standalone CPU runner on our host functions.

It changes vLLM for the whole process, so only a child pytest loads it.
"""

import functools
import json
from collections import Counter
from pathlib import Path

import pytest

from ascend_overlay.runner import host_ops

# A file that is not listed runs, so a release that adds one is noticed.
OTHER_SUBJECTS = {
    "test_cpu_attn_utils.py": "attention metadata",
    "test_cpu_ec_connector.py": "the encoder cache connector",
    "test_cpu_encoder_cache.py": "the encoder cache",
    "test_cpu_encoder_runner.py": "multimodal encoders",
    "test_cpu_kv_block_zeroer.py": "zeroing of cache blocks",
    "test_cpu_kv_connector.py": "the KV connector",
    "test_cpu_lora_utils.py": "LoRA bookkeeping",
    "test_cpu_pp_utils.py": "pipeline parallelism",
}

# As written, each of these scores 1e11 to 8e11 logits, which takes hours in all. They keep their
# sample counts and tolerances on a smaller vocabulary, and the gap shrinks with it so that the
# tail keeps its share. test_host_ops.py covers the far tail of a large vocabulary.
RESIZED = {
    "test_sampling_matches_target_distribution": {"VOCAB_SIZE": 500, "HEAD_LOG_GAP": 12.0},
    "test_zero_count_tokens_are_never_sampled": {"VOCAB_SIZE": 500, "HEAD_LOG_GAP": 12.0},
    "test_full_vocab_distribution_fidelity": {"VOCAB_SIZE": 100},
}

calls = Counter()
outcomes = {}


def _counted(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        calls[function.__name__] += 1
        return function(*args, **kwargs)

    return wrapper


def pytest_addoption(parser):
    parser.addoption("--host-ops-report", type=Path, required=True, help="JSON file to write")


def pytest_configure():
    from vllm import platforms

    class HostPlatform(platforms.Platform):
        """Out of tree, like ours. vLLM's CPU platform needs its compiled module or Triton."""

        _enum = platforms.PlatformEnum.OOT
        device_name = device_type = "cpu"
        # Inductor would build C++ for helpers that are not under test.
        simple_compile_backend = "eager"

    platforms.current_platform = HostPlatform()

    from vllm import _cpu_ops

    for name in host_ops.__all__:
        setattr(_cpu_ops, name, _counted(getattr(host_ops, name)))


def pytest_ignore_collect(collection_path):
    return collection_path.name in OTHER_SUBJECTS or None


def pytest_collection_modifyitems(items):
    # Each file skips itself except on a non-x86 CPU build.
    # A skip from anywhere else stays, and fails the parent test.
    for module in {item.getparent(pytest.Module) for item in items}:
        module.own_markers[:] = [mark for mark in module.own_markers if mark.name != "skipif"]


@pytest.fixture(autouse=True)
def _resize(request, monkeypatch):
    for constant, value in RESIZED.get(request.node.originalname, {}).items():
        monkeypatch.setattr(request.module, constant, value)


def pytest_collectreport(report):
    if not report.passed:
        outcomes[report.nodeid] = report.outcome


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish(session):
    report = {"calls": calls, "outcomes": outcomes}
    session.config.getoption("--host-ops-report").write_text(json.dumps(report))
