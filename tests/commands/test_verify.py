"""The `verify` command's usage, report and verdict. tests/serving/test_verify.py runs models."""

import json
import shlex

import pytest
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from ascend_overlay.cli.main import main
from ascend_overlay.plan.command_line import CommandLine
from ascend_overlay.verify.redaction import Redactor
from ascend_overlay.verify.verdict import LayerError, Limits, TokenError, judge
from tests.support.models import SMOLLM2
from tests.support.processes import command, refusal

SERVE = "--", "vllm", "serve", "some/model"
LIMITS = Limits.of("bfloat16", is_quantized=False)
SOUND = LayerError("layers.0", "", "decode", 0.004, 0.01, (0, 1))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--", "vllm", "bench"), "vllm serve MODEL"),
        (("--", "vllm", "serve"), "name the model"),
        (("--context", "8", *SERVE), "give 48 to 32768"),
        (("--context", "1e3", *SERVE), "give 48 to 32768"),
    ],
)
def test_wrong_usage(capsys, arguments, expected):
    with pytest.raises(SystemExit, match="2"):
        main(["verify", *arguments])
    assert expected in capsys.readouterr().err


def test_no_file_is_overwritten_and_a_crash_still_gives_json(write, tmp_path):
    write("site/vllm/__init__.py", "import os; os.abort()")
    earlier = write("ascend-overlay-verify.json", "mine")
    options = {"env": {"PYTHONPATH": tmp_path / "site"}, "cwd": tmp_path}
    assert "File exists" in refusal(command("verify", "--report", earlier, *SERVE, **options))
    result = command("verify", "--json", *SERVE, **options)
    assert "The run on the device stopped" in refusal(result)
    report = json.loads(result.stdout)
    assert report == json.loads((tmp_path / "ascend-overlay-verify-2.json").read_text())
    assert (report["ok"], report["mean_error"], earlier.read_text()) == (False, None, "mine")
    assert report["findings"] == []


@pytest.mark.parametrize(
    "words",
    [
        "vllm serve m --api-key s3cret other-s3cret --seed 1",
        "vllm serve m --api_key=s3cret --seed 1",
        "vllm serve m --api-k s3cret --hf-tok hf_s3cret --seed 1",
        "vllm serve m --api-key=-s3cret --hf-token 's3cret with/a space' --seed 1",
        "HF_TOKEN=hf_s3cret VLLM_API_KEY=s3cret AWS_ACCESS_KEY_ID=xs3cret vllm serve m --seed 1",
        "https_proxy=http://ada:s3cret@proxy vllm serve s3://bucket/m?signature=xs3cret --seed 1",
        "vllm serve https://ada:p@s3cret@host/m?signature=xs3cret --seed 1",
        """vllm serve m --model-loader-extra-config '{"s3": {"password": "s3cret"}}' --seed 1""",
        "vllm serve m --model-loader-extra-config.s3_secret_access_key s3cret --seed 1",
    ],
)
def test_secrets_are_taken_out(words):
    redactor = Redactor(CommandLine.read(shlex.split(f"{words} --max-num-batched-tokens 64")))
    assert "s3cret" not in redactor.command() + redactor.text(f"vLLM refused: {words}")
    assert redactor.command().endswith(" --seed 1 --max-num-batched-tokens 64")


def test_secrets_are_taken_out_of_the_reference():
    reference = "s3://ada:s3cret@bucket/m?signature=xs3cret"
    redactor = Redactor(CommandLine.read(SERVE[1:]), reference)
    assert redactor.text(reference) == "s3://<removed>@bucket/m?<removed>"


def _tokens(*replayed, eager=0.02, logprob=0.03):
    prefills = [TokenError("prefill", False, logprob, eager, eager)] * 100
    return prefills + [TokenError("decode", True, logprob, x, eager) for x in replayed]


def test_the_first_layer_is_the_earliest_of_any_stage_and_phase():
    late = LayerError("layers.9", "", "prefill", 0.9, 0.9, (1, 2))
    early = LayerError("layers.3", "layers.3.o_proj", "decode", 0.001, 0.5, (0, 70))
    report = judge([late, SOUND, early], _tokens(), LIMITS)
    assert report["first_layer_off"] == "layers.3"
    assert "in its own code before layers.3.o_proj, only in decode" in report["findings"][0]


@pytest.mark.parametrize(
    ("layers", "tokens", "finding"),
    [
        ([SOUND], _tokens(*[0.12] * 18, eager=0.1), None),  # rounding, in a deep model
        ([SOUND], _tokens(*[0.02] * 17, 0.4), "Only replayed graphs are off"),
        ([SOUND], _tokens(logprob=0.4), "No single layer is off"),
        ([], _tokens(), "No layer could be compared"),
    ],
)
def test_what_no_layer_shows(layers, tokens, finding):
    report = judge(layers, tokens, LIMITS)
    assert [each.startswith(finding) for each in report["findings"]] == [True] * bool(finding)
    assert report["ok"] == (finding is None)


@pytest.mark.parametrize(("num_other", "is_ok"), [(4, True), (12, False)])
def test_a_router_may_differ_on_a_few_tokens_and_the_host_follows_it(num_other, is_ok):
    from ascend_overlay.verify.layers import Comparer, Site

    ours = torch.arange(36).view(18, 2)
    theirs = ours.flip(1)
    theirs[:num_other, 0] += 40
    comparer, site = Comparer(), Site("router", "", 0, "1")
    comparer.begin_step({site: theirs}, ["decode"] * 18)
    comparer(site, ours, is_choice=True)
    assert ours.equal(theirs)
    assert judge(list(comparer.errors(0)), _tokens(), LIMITS)["ok"] == is_ok


@pytest.mark.full
def test_a_real_model_passes(tmp_path):
    line = "--", "ASCEND_OVERLAY_DEVICE=sim-a2", "vllm", "serve", SMOLLM2
    env = {"HF_HUB_CACHE": HF_HUB_CACHE}  # which `own_cache` would move
    result = command("verify", "--json", "--context", "64", *line, env=env, cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["error"], report["findings"]) == (0, None, [])
    assert (report["input"], report["graphs"]["is_off"]) == ("text", False)
    assert 0 < report["mean_error"] < 0.1
    assert report["versions"]["vllm"]
