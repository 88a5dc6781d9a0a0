"""`list-patches` and `show`."""

import json
from importlib import metadata

import pytest

from ascend_overlay.patching.index import load_index
from tests.support.processes import command, last_line, overlay_on, refusal

FIELDS = {
    "id",
    "family",
    "kind",
    "targets",
    "versions",
    "reason",
    "remove_when",
    "upstream",
    "status",
}


def _statuses(*flags, **options):
    listing = json.loads(command("list-patches", "--json", *flags, **options).stdout)
    return {patch["id"]: patch["status"] for patch in listing["patches"]}


def test_json_describes_every_patch_in_full():
    listing = json.loads(command("list-patches", "--json").stdout)
    assert listing["vllm"] == metadata.version("vllm")
    assert [patch["id"] for patch in listing["patches"]] == [patch.id for patch in load_index()]
    assert all(patch[field] for patch in listing["patches"] for field in FIELDS)
    assert json.loads(command("show", "platform-plugin", "--json").stdout) == listing["patches"][0]


def test_the_table_fits_80_columns_without_cutting_anything():
    rows = [
        row.split() for row in command("list-patches", env={"COLUMNS": "80"}).stdout.splitlines()
    ]
    statuses = _statuses()
    for patch in load_index():
        first, *others = patch.versions.replace(",", ", ").split()
        place = rows.index([patch.id, patch.family, patch.kind, first, statuses[patch.id]])
        assert rows[place + 1 :][: len(others)] == [[clause] for clause in others]


def test_show_prints_targets_and_reason():
    shown = " ".join(command("show", "platform-plugin").stdout.split())
    assert "vllm.plugins:load_plugins_by_group[ascend_overlay]" in shown
    assert load_index()[0].reason in shown


def test_status_follows_the_release_and_the_skip_list():
    old = _statuses("--vllm", "0.34.0+empty", env={"ASCEND_OVERLAY_SKIP": "norm-kernels"})
    new = _statuses("--vllm", "0.35.0")
    ids = "rotary-layer", "rotary-kernel", "norm-kernels"
    assert [old[name] for name in ids] == ["applies", "not-needed", "skipped"]
    assert [new[name] for name in ids] == ["not-needed", "applies", "applies"]


def test_an_unsupported_vllm_is_a_finding(vllm_copy):
    vllm_copy.set_version("0.99.0")
    vllm_copy.write("_cpu_ops.py", "")
    env = {"PYTHONPATH": vllm_copy.path}
    assert "host-ops" in refusal(command("list-patches", env=env))
    assert set(_statuses(env=env).values()) == {"unsupported-vllm"}
    assert "one of 0.34.0, 0.35.0" in refusal(command("list-patches", "--vllm", "0.29.0"))


@pytest.mark.parametrize("env", [{}, overlay_on()])
def test_listing_imports_neither_torch_nor_vllm(env):
    code = """
        import sys
        from ascend_overlay.cli.main import main
        assert main(["list-patches"]) == 0
        print(sorted({"torch", "vllm", "transformers", "numpy", "wrapt"} & set(sys.modules)))
    """
    assert last_line(code, env=env) == "[]"


def test_a_mistyped_id_gets_the_nearest():
    assert "Did you mean host-ops" in refusal(command("show", "hostops"))


@pytest.mark.parametrize("words", [[], ["show"], ["list-patches", "--json", "--markdown"], ["x"]])
def test_wrong_usage_exits_2(words):
    result = command(*words)
    assert (result.returncode, result.stdout) == (2, "")
