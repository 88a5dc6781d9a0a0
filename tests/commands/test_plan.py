"""The `plan` command's usage, output and exit statuses."""

import json

import pytest

from ascend_overlay.cli.main import main
from tests.support.processes import command

SERVE = "--", "vllm", "serve", "no/such-model"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (SERVE, "--chip"),
        (("--chip", "950", *SERVE), "invalid choice"),
        (("--chip", "a2", "--", "vllm", "bench"), "vllm serve MODEL"),
        (("--chip", "a2", "--memory", "nan", *SERVE), "give GiB"),
        (("--chip", "a2", "--architecture", "X", *SERVE), "goes with --flags-only"),
        (("--chip", "a2", "--flags-only", "--memory", "64", *SERVE), "no effect"),
    ],
)
def test_wrong_usage(capsys, arguments, expected):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments])
    assert expected in capsys.readouterr().err


def test_json_is_all_that_is_printed():
    variables = {"VLLM_ASCEND_ENABLE_MLAPO": "1", "VLLM_USE_MODELSCOPE": "true"}
    line = "--", "VLLM_PLUGINS=ascend", "ASCEND_OVERLAY=0", *SERVE[1:], "-ep", "--seed", "1"
    result = command("plan", "--chip", "310P", "--flags-only", "--json", *line, env=variables)
    report = json.loads(result.stdout)
    assert (result.returncode, result.stderr, report["ok"]) == (1, "", False)
    assert any('pip install ".[modelscope]"' in note for note in report["notes"])
    whats = [x["what"] for x in report["blockers"]]
    assert whats == ["VLLM_PLUGINS", "ASCEND_OVERLAY", "--enable-expert-parallel"]
    assert all(x["why"] and x["fix"] for x in report["blockers"] + report["ignored"])
    assert [(x["what"], x["status"]) for x in report["ignored"]] == [
        ("VLLM_ASCEND_ENABLE_MLAPO", "done anyway")
    ]
    assert report["command"] == (
        "VLLM_PLUGINS=ascend_overlay ASCEND_OVERLAY=1 vllm serve no/such-model --seed 1"
    )


@pytest.mark.full
def test_a_line_that_starts_is_printed_with_the_switch():
    result = command("plan", "--chip", "a3", "--flags-only", *SERVE, "-ep")
    assert result.returncode == 0
    assert result.stdout.startswith("No flag blocks a start on the A3. The model was not read.")
    assert result.stdout.endswith("  ASCEND_OVERLAY=1 vllm serve no/such-model -ep\n")
