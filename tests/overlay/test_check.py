"""`check`, and what `gate` lists, on edited copies of the installed vLLM."""

import ast
import json
import re

import pytest

from ascend_overlay.patching.index import load_index
from tests.overlay.conftest import RELEASE
from tests.overlay.wheels import Index
from tests.support.processes import command, refusal

MANAGERS = "v1/core/single_type_kv_cache_manager.py"
WORKER_UTILS = "v1/worker/utils.py"


def check(*flags, **options):
    result = command("check", "--json", *flags, **options)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"])
    return report


def affected(report):
    quiet = "unchanged", "not-needed", "outside-vllm"
    return {row["id"]: row["verdict"] for row in report["patches"] if row["verdict"] not in quiet}


def by_name(report):
    return {finding["symbol"].split(":")[1]: finding for finding in report["findings"]}


@pytest.mark.serving
def test_the_installed_release_passes():
    report = check("--offline")
    assert (report["ok"], report["against"], report["findings"]) == (True, RELEASE, [])
    assert [row["id"] for row in report["patches"]] == [patch.id for patch in load_index()]
    assert report["torch_npu"]["version"]


def test_rewording_changes_nothing_and_nothing_is_run(vllm_copy):
    for name in MANAGERS, WORKER_UTILS, "v1/worker/gpu_worker.py", "sampling_params.py":
        tree = ast.parse((vllm_copy.path / "vllm" / name).read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                node.body[0].value.value = "Reworded."
        # Every comment goes, every statement is laid out anew, and each block gets a comment.
        vllm_copy.write(name, re.sub(r":\n", ":  # reworded\n", ast.unparse(tree)))
    vllm_copy.edit("__init__.py", "\nimport typing\n", "\nraise SystemExit('vLLM ran')\n")
    report = check("--vllm", vllm_copy.path, "--offline")
    assert (report["ok"], report["findings"]) == (True, [])


def test_editing_a_target_flags_exactly_its_patch(vllm_copy):
    # Another patch rests on an override of this method, in the same file.
    old = "if apply_admission_cap and self.max_admission_blocks_per_request is not None:"
    vllm_copy.edit(MANAGERS, old, "if apply_admission_cap:")
    report = check("--vllm", vllm_copy.path, "--offline")
    assert affected(report) == {"window-admission": "body"}
    (finding,) = report["findings"]
    changes = [
        line.split(maxsplit=1) for line in finding["diff"].splitlines()[2:] if line[0] in "+-"
    ]
    assert changes == [["-", old], ["+", "if apply_admission_cap:"]]


def test_each_way_of_resting_on_vllm_is_covered(vllm_copy):
    vllm_copy.edit("v1/worker/gpu_worker.py", "def _make_model_runner(", "def _new_model_runner(")
    vllm_copy.edit("utils/torch_utils.py", "def set_random_seed(", "def set_random_seed(rank, ")
    vllm_copy.edit("forward_context.py", "Forward context is not set.", "No context.")
    vllm_copy.edit("config/model.py", "def _is_valid_dtype(", "def _takes_dtype(")
    for caller in "utils/system_utils.py", "v1/executor/multiproc_executor.py":
        vllm_copy.edit(caller, "    _maybe_force_spawn()", "    pass  # _maybe_force_spawn()")
    ray_env = "v1/executor/ray_env_utils.py"
    vllm_copy.write("ray_env.py", (vllm_copy.path / "vllm" / ray_env).read_text())
    vllm_copy.write(ray_env, "from vllm.ray_env import *")
    report = check("--vllm", vllm_copy.path, "--offline")

    found = by_name(report)
    assert {name: (finding["kind"], finding["ok"]) for name, finding in found.items()} == {
        "Worker": ("body", False),  # subclassed
        "Worker._make_model_runner": ("removed", False),  # overridden
        "set_random_seed": ("signature", False),  # imported
        "_is_valid_dtype": ("removed", False),  # imported inside a function
        "get_forward_context": ("body", True),  # imported, and called as before
        "_maybe_force_spawn": ("uncalled", False),
        "get_driver_env_vars": ("moved", False),  # a patch on the re-export would come too late
    }
    assert affected(report) == {"spawn-after-npu": "uncalled", "ray-visible-cards": "moved"}
    override = found["Worker._make_model_runner"]
    workers = "ascend_overlay.runner.worker", "ascend_overlay.verify.worker"
    assert override["uses"] == [{"module": module, "how": "overrides"} for module in workers]
    assert override["successors"] == ["vllm.v1.worker.gpu_worker:Worker._new_model_runner"]


def test_renaming_a_private_attribute_that_a_patch_relies_on_fails(vllm_copy):
    vllm_copy.edit("v1/core/sched/scheduler.py", "grammar_compile_error_reqs", "failed_reqs")
    vllm_copy.edit("v1/worker/cpu/pp_utils.py", "self.broadcast_group", "self.broadcast_to")
    vllm_copy.edit("v1/request.py", "self._all_token_ids", "self._token_ids")
    report = check("--vllm", vllm_copy.path, "--offline")

    removed = {name: item for name, item in by_name(report).items() if item["kind"] == "removed"}
    assert {name: item["successors"][0].split(":")[1] for name, item in removed.items()} == {
        "Scheduler.grammar_compile_error_reqs": "Scheduler.failed_reqs",
        "PPHandler.broadcast_group": "PPHandler.broadcast_to",
        "Request._all_token_ids": "Request._token_ids",
    }
    assert {name for name, verdict in affected(report).items() if verdict == "removed"} == {
        "lora-catalog",
        "pipeline-tokens",
        "non-finite-logits",
        "transfer-errors",
        "pull-connector",
        "layerwise-connector",
    }
    vllm_copy.set_version("0.99.0")
    refused = refusal(command("list-patches", env={"PYTHONPATH": vllm_copy.path}))
    assert "pipeline-tokens" in refused


def test_an_edited_installation_is_judged_even_with_no_source_to_diff(vllm_copy, tmp_path):
    vllm_copy.edit(WORKER_UTILS, "sizes.pop()", "sizes.pop() + 1")
    report = check("--offline", env={"PYTHONPATH": vllm_copy.path, "XDG_CACHE_HOME": tmp_path})
    assert affected(report) == {"split-kv-allocation": "body"}
    assert "there are no diffs" in report["notes"][0]


def test_gate_lists_what_needs_a_look_in_a_new_release(vllm_copy, tmp_path):
    new = f"{RELEASE.rpartition('.')[0]}.99"  # a later minor one must have what later patches need
    vllm_copy.set_version(new)
    vllm_copy.edit(WORKER_UTILS, "sizes.pop()", "sizes.pop() + 1")
    (metadata,) = vllm_copy.path.glob("*.dist-info/METADATA")
    metadata.write_text("Requires-Dist: torch==9.2.0\n")
    index = Index(tmp_path, "uv")
    index.publish("torch-npu", "9.1.0", {})
    result = command("gate", vllm_copy.path, "--output", tmp_path, env=index.env)
    assert result.returncode == 0, result.stderr
    assert f"against the record of {RELEASE}" in result.stdout
    assert re.search(r":allocate_kv_cache\n +split-kv-allocation patches it", result.stdout)
    assert "torch-npu: There is none for torch 9.2.0." in result.stdout
    assert json.loads((tmp_path / f"{new}.json").read_text())["torch_npu"] is None
