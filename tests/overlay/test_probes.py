"""`probe` on the real vLLM: stock, patched and repaired."""

import json

import pytest

from ascend_overlay.patching.index import load_index, select
from tests.overlay.conftest import RELEASE
from tests.support.processes import ROOT, command, refusal


def probe(*words, **options):
    result = command("probe", "--json", *words, **options)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return {row["id"]: row for row in report["patches"]}


# Those that need torch-npu give both answers in tests/real_torch_npu/.
@pytest.mark.serving
@pytest.mark.parametrize(("flags", "needed"), [([], True), (["--patched"], False)])
def test_each_patch_is_needed_on_stock_vllm_and_not_once_applied(flags, needed):
    # The switch that the user has set must not count.
    answers = probe(*flags, env={"ASCEND_OVERLAY": str(int(needed))})
    advice = [f"{a['id']}: {a['evidence']}. {a['advice']}" for a in answers.values() if a["advice"]]
    assert not advice, "\n".join(advice)
    answered = {name for name, answer in answers.items() if answer["needed"] is needed}
    assert answered == {patch.id for patch in select(load_index(), RELEASE, ())}


def test_repairing_a_fault_upstream_retires_its_patch_alone(vllm_copy):
    vllm_copy.edit(
        "v1/core/single_type_kv_cache_manager.py",
        "num_required_blocks, self.max_admission_blocks_per_request\n",
        "num_required_blocks, self.max_admission_blocks_per_request"
        " + self.get_num_skipped_tokens(total_computed_tokens) // self.block_size\n",
    )
    # An activation in one launch, and a layer without Triton. Nothing is registered for either.
    vllm_copy.edit(
        "model_executor/layers/activation.py",
        "return F.silu(x[..., :d]) * x[..., d:]",
        "return F.glu(x)",
    )
    mamba = "model_executor/layers/mamba/mamba_mixer2.py"
    vllm_copy.write(
        mamba,
        (vllm_copy.path / "vllm" / mamba).read_text()
        + "\nMambaMixer2.conv_ssm_forward = lambda self, projected_states, output: output.zero_()",
    )
    expected = dict.fromkeys(["window-admission", "swiglu-kernel", "mamba-kernels"], False)
    expected |= dict.fromkeys(["loaded-state-block", "no-cacheable-group", "delta-kernels"], True)
    answers = probe(*expected, env={"PYTHONPATH": vllm_copy.path})
    assert {name: answer["needed"] for name, answer in answers.items()} == expected
    file = ROOT / "patches/kv_cache_coordinator/window_admission.py"
    assert f"delete {file} and its line in INDEX" in answers["window-admission"]["advice"]


def test_a_probe_that_is_asked_for_and_cannot_run_is_an_error():
    (answer,) = probe("torch-npu-autoload").values()
    assert (answer["status"], answer["needed"]) == ("error", None)
    assert "Did you mean host-ops" in refusal(command("probe", "hostops"))
