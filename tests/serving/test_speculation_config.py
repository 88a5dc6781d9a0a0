"""Each spelling of --speculative-config is honoured, ignored with a warning, or refused by name."""

import json
from unittest import mock

import pytest

from ascend_overlay.errors import OverlayError
from tests.support.drafts import save_with_mtp
from tests.support.speculation import NGRAM

pytestmark = pytest.mark.serving


def _flag(**keys):
    return ["--speculative-config", json.dumps(NGRAM | keys)]


def _resolve(model, flags):
    """Return the method, the number of drafts, whether steps are asynchronous, and the warnings."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from ascend_overlay.logger import logger

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", str(model), "--skip-tokenizer-init", *flags])
    with mock.patch.object(logger, "warning") as warning:
        config = EngineArgs.from_cli_args(parsed).create_engine_config()
    warnings = " ".join(text % tuple(values) for (text, *values), _ in warning.call_args_list)
    is_async = config.scheduler_config.async_scheduling
    return config.speculative_config.method, config.num_speculative_tokens, is_async, warnings


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            ["--speculative_config", json.dumps(NGRAM | {"enforce_eager": True})],
            ("ngram", 3, False),
        ),
        (["-sc.method", "suffix", "-sc.num-speculative-tokens", "2"], ("suffix", 2, False)),
        (
            ["--spec-method=ngram_gpu", "--spec-tokens=1", "--async-scheduling"],
            ("ngram_gpu", 1, True),
        ),
        (["--spec-model=[ngram]", "--spec-tokens=4"], ("ngram", 4, False)),
        (_flag(rejection_sample_method="standard"), ("ngram", 3, False)),
    ],
)
def test_spellings(driver, checkpoint, flags, expected):
    *found, warnings = driver("sim-310p")(_resolve, checkpoint("qwen3"), flags)
    assert tuple(found) == expected
    assert "--speculative-config" not in warnings


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek-v3", ["--speculative-config", '{"method": "deepseek_mtp"}', "--spec-tokens=3"]),
        ("qwen3.5", ["-sc", '{"method": "qwen3_5_mtp", "num_speculative_tokens": 3}']),
        (
            "qwen3.5",
            [f"--speculative-config.{x}" for x in ("method=mtp", "num_speculative_tokens=3")],
        ),
    ],
)
def test_spellings_of_mtp(driver, tmp_path, name, flags):
    *found, _ = driver("sim-310p")(_resolve, save_with_mtp(name, tmp_path), flags)
    assert found == ["mtp", 3, True]


def test_keys_that_change_no_text_are_ignored_by_name(driver, checkpoint):
    keys = {"disable_padded_drafter_batch": False, "draft_sample_method": "probabilistic"}
    *_, warnings = driver("sim-310p")(_resolve, checkpoint("qwen3"), _flag(**keys))
    assert all(f"{key} is ignored" in warnings for key in keys)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (_flag(method="extract_hidden_states"), "method extract_hidden_states .* one of .*ngram"),
        (
            _flag(rejection_sample_method="synthetic", synthetic_acceptance_rates=[0.9, 0.5, 0.1]),
            "rejection_sample_method='synthetic'.*synthetic_acceptance_rates",
        ),
        (_flag(enable_adaptive_verification=True), "enable_adaptive_verification"),
        (_flag(no_such_key=1), "no_such_key"),
        ([*_flag(), "--pipeline-parallel-size=2"], "with --pipeline-parallel-size"),
        ([*_flag(), "--runner=pooling"], "with a pooling model"),
        ([*_flag(), "--enable-trace-replay"], "with --enable-trace-replay"),
    ],
)
def test_refusals(driver, checkpoint, flags, expected):
    with pytest.raises(OverlayError, match=expected):
        driver("sim-310p")(_resolve, checkpoint("qwen3"), flags)


def _refuse_parallel_drafting(model):
    with pytest.raises(ValueError, match=r"parallel_drafting is \w+ supported"):  # not picklable
        _resolve(model, _flag(parallel_drafting=True))


def test_parallel_drafting_is_refused_where_the_method_cannot_do_it(driver, checkpoint):
    driver("sim-310p")(_refuse_parallel_drafting, checkpoint("qwen3"))
