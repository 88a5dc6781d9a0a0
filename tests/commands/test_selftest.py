"""`selftest` as users run it."""

import json
import os
import platform
import subprocess
from pathlib import Path

import pytest

from ascend_overlay.checks.report import anonymous
from tests.support.processes import BIN, ROOT, command, refusal
from tests.support.real_torch_npu import stand_in_cann

REPORT = "ascend-overlay-selftest.json"
MLA = {
    *("latent_decode", "latent_prefill", "expanded_prefill", "select_tokens", "sparse_attention"),
    *("latent_projection", "latent_rotary", "latent_write", "latent_prolog"),
    *("compressed_decode", "rotate_pairs"),
}
INT8_CACHE = {"int8_attention", "int8_latent_attention", "int8_latent_decode", "int8_decode"}
ONLY_ON_A2 = {
    *("weight_only_experts", "int4_experts", "dynamic_experts_swiglu"),
    *("add_rms_norm_dynamic_quant", "w4a16_experts", "w4a8_by_group_experts"),
}
# The names are released, so they are written out here.
ROLES = {
    *("linear", "rms_norm", "add_rms_norm", "swiglu", "rotary", "row_max_abs", "experts"),
    *("static_linear", "dynamic_linear", "weight_only_linear", "int4_linear", "dynamic_experts"),
    *("blocks", "write_cache", "decode", "prefill", "long_prefill", "chunked_prefill"),
    *("windowed", "bidirectional", "convolve", "scan_decode", "scan_prefill"),
    *("gemma_rms_norm", "mrope", "windowed_decode", "top_k_top_p"),
    *("router", "permute_tokens", "expert_loop", "static_experts", "add_rms_norm_quant"),
    *("w4a16_linear", "w8a16_by_group_linear"),
    *("sink_attention", "sink_decode", "capped_attention", "capped_decode", "two_way"),
    *("biased_experts", "gated_activation"),
    *ONLY_ON_A2,
    *MLA,
    *INT8_CACHE,
}
UNUSED_ROLES = {
    "cpu": {
        "row_max_abs",
        "latent_prolog",
        "long_prefill",
        *("windowed_decode", "sink_decode", "capped_decode"),
        "int8_decode",
        "top_k_top_p",
        *("static_experts", "add_rms_norm_quant", *ONLY_ON_A2),
    },
    "sim-310p": MLA | INT8_CACHE | ONLY_ON_A2 | {"top_k_top_p"},
    "sim-a2": {"long_prefill"},
}


@pytest.fixture
def selftest(tmp_path):
    def run(device, *flags, env=None):
        env = {"ASCEND_OVERLAY_DEVICE": device, **(env or {})}
        result = command("selftest", *flags, env=env, cwd=tmp_path)
        report = json.loads((tmp_path / REPORT).read_text(), parse_constant=pytest.fail)
        assert result.returncode == (0 if report["ok"] else 1), result.stderr
        return result, report

    return run


@pytest.fixture
def short(write, tmp_path):
    """The variables for a run over the first `shapes` shapes, with the named faults."""

    def variables(shapes, *faults):
        code = f"from tests.commands.faults import install; install({shapes}, {faults})"
        folder = write("site/sitecustomize.py", code).parent
        return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "HUNG": os.devnull}

    return variables


def _outcomes(report):
    return [(row["name"], row["outcome"]) for row in report["kernels"]]


@pytest.mark.parametrize(
    ("device", "chip", "dtypes", "kernel"),
    [
        ("cpu", "cpu", {"float32", "bfloat16", "float16"}, "torch"),
        ("sim-310p", "Ascend310P", {"float16"}, "_npu_paged_attention_splitfuse"),
        pytest.param(
            *("sim-a2", "Ascend910B", {"bfloat16", "float16"}, "npu_fused_infer_attention_score"),
            marks=pytest.mark.full,
        ),
    ],
)
def test_every_kernel_agrees(selftest, device, chip, dtypes, kernel):
    result, report = selftest(device, "--json")
    rows = report["kernels"]
    assert json.loads(result.stdout) == report
    assert (report["ok"], report["device"]) == (True, device)
    assert report["chip"].startswith(chip)
    assert all(row["max_error"] <= row["tolerance"] for row in rows if row["documented"])
    assert all(bool(row["seconds"]) == (row["outcome"] == "agrees") for row in rows)
    assert (kernel, "agrees") in _outcomes(report)
    assert {row["role"] for row in rows} == ROLES - UNUSED_ROLES[device]
    assert {row["shape"]["dtype"] for row in rows} == dtypes
    assert {row["shape"]["head_size"] for row in rows} >= {64, 80, 128, 256}
    assert f"[{len(rows)}/{len(rows)}]" in result.stderr


def test_the_a2_passes_though_it_refuses_an_undocumented_size(selftest, short):
    result, report = selftest("sim-a2", env=short(1))
    assert result.returncode == 0
    assert {row["shape"]["dtype"] for row in report["kernels"]} == {"bfloat16", "float16"}
    assert {outcome for outcome in _outcomes(report) if outcome[1] != "agrees"} == {
        ("npu_fused_infer_attention_score", "raised")
    }


@pytest.mark.parametrize("device", ["sim-310p", "sim-a2"])
def test_a_missing_and_a_wrong_kernel_are_named(selftest, short, device):
    faults = {
        "ASCEND_OVERLAY_SIM_MISSING_OPS": "_npu_paged_attention",
        "ASCEND_OVERLAY_SIM_WRONG_OPS": "npu_swiglu",
    }
    result, report = selftest(device, env=short(1) | faults)
    assert result.returncode == 1
    failures = {(row["name"], row["outcome"]) for row in report["kernels"] if not row["ok"]}
    assert failures == {("_npu_paged_attention", "raised"), ("npu_swiglu", "wrong")}
    assert report["variables"].items() >= faults.items()
    table = [line.split() for line in result.stdout.splitlines()]
    assert {row[1] for row in table if len(row) == 6 and row[4:] == ["-", "failed"]} == {
        "_npu_paged_attention",
        "npu_swiglu",
    }
    assert "npu_swiglu (swiglu)\n  off by " in result.stdout


def test_a_kernel_that_crashes_is_named_and_the_rest_still_run(selftest, short):
    _, report = selftest("cpu", env=short(3, "aborts"))
    once = [("aborts", "crashed"), ("sound", "agrees")]
    assert _outcomes(report) == [*once, *once, ("aborts", "not-run"), ("sound", "agrees")]
    assert [row["ok"] for row in report["kernels"]] == [False, True] * 3
    assert "died of SIGABRT" in report["kernels"][0]["problem"]


def test_a_hang_or_a_spoilt_device_is_not_laid_to_the_next_kernel(selftest, short):
    _, report = selftest("cpu", "--timeout=5", env=short(1, "hangs", "poisons"))
    assert _outcomes(report) == [("hangs", "hung"), ("poisons", "raised"), ("sound", "agrees")]


def test_an_undocumented_kernel_that_fails_is_only_noted(selftest, short):
    result, report = selftest("cpu", env=short(1, "undocumented"))
    assert result.returncode == 0
    assert _outcomes(report) == [("undocumented", "wrong"), ("sound", "agrees")]
    assert "swiglu undocumented 0/1 2.0e+00 - noted" in " ".join(result.stdout.split())


def test_the_report_is_strict_json_and_names_nobody(selftest, short, tmp_path):
    _, report = selftest("cpu", env=short(1, "raises", "nan") | {"HOME": tmp_path / "ada l"})
    raised, not_finite, _ = report["kernels"]
    assert raised["problem"] == "OSError: no .../libatb.so on <host>"
    assert (not_finite["ok"], not_finite["max_error"]) == (False, None)
    assert report["versions"]["python"] == platform.python_version()
    assert str(tmp_path) not in json.dumps(report)


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("owner ada of '/data/ada/x.so'", "owner <user> of '.../x.so'"),
        ("no access to /home/ada", "no access to /<home>"),
        ("NPU7 and npu7.example.org", "<host> and <host>"),
        ("adapter 3/4 and/or more", "adapter 3/4 and/or more"),
    ],
)
def test_names_are_taken_out_of_messages(monkeypatch, text, cleaned):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr(platform, "node", lambda: "npu7.example.org")
    assert anonymous(text) == cleaned


def test_termination_ends_a_hung_child_and_keeps_the_results(short, tmp_path):
    os.mkfifo(hung := tmp_path / "hung")
    env = os.environ | short(1, "nan", "hangs") | {"HUNG": str(hung)}
    words = BIN / "ascend-overlay", "selftest", "--report", tmp_path / "partial.json"
    with subprocess.Popen(words, env=env) as process:
        child = int(hung.read_text())
        process.terminate()
    assert process.returncode == 1
    assert not Path(f"/proc/{child}").exists()
    report = json.loads((tmp_path / "partial.json").read_text())
    assert _outcomes(report) == [("nan", "wrong")]
    assert report["error"].startswith("Interrupted")


def test_a_device_that_cannot_be_opened_still_gives_json(selftest, write, tmp_path):
    write("torch/__init__.py", "import os; os.abort()")
    result, report = selftest("cpu", "--json", env={"PYTHONPATH": tmp_path})
    assert json.loads(result.stdout) == report
    assert (report["ok"], report["kernels"]) == (False, [])
    assert "died of SIGABRT. `ascend-overlay doctor`" in refusal(result)


def test_a_report_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    result = command("selftest", "--report", tmp_path / "no/such/folder.json")
    assert "Name another file with --report" in refusal(result)
    assert "Opening" not in result.stderr


@pytest.mark.full
@pytest.mark.parametrize(("chip", "name"), [("310p", "Ascend310P3"), ("a2", "Ascend910B3")])
def test_kernels_that_compute_nothing_fail_on_the_real_torch_npu(selftest, chip, name):
    _, report = selftest("auto", env=stand_in_cann(chip))
    assert (report["ok"], report["device"], report["chip"]) == (False, "npu", name)
    assert {outcome for _, outcome in _outcomes(report)} == {"wrong"}
