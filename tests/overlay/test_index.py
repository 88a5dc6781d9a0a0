"""The patches themselves: their index, their listing and their probes."""

from importlib import metadata

import pytest

from ascend_overlay.patches import INDEX
from ascend_overlay.patching.index import find, load_index, select
from ascend_overlay.runner.families import SUPPORTED
from ascend_overlay.version_gates.records import release_of, supported_releases
from tests.support.processes import ROOT, child, command, last_line, overlay_on

RELEASE = release_of(metadata.version("vllm"))


def test_the_index_and_the_folders_agree():
    files = {path for path in (ROOT / "patches").glob("*/*.py") if path.stem != "__init__"}
    assert sorted(INDEX) == sorted(f"{path.parent.name}.{path.stem}" for path in files)
    names = [f"{patch.family}.{patch.id}".replace("-", "_") for patch in load_index()]
    assert names == list(INDEX)


def test_every_patch_covers_a_supported_release():
    assert [p.id for p in load_index() if not any(map(p.covers, supported_releases()))] == []


def test_patches_md_is_current():
    listing = command("list-patches", "--markdown").stdout
    assert (ROOT / "PATCHES.md").read_text() == listing, "run `make generate`"


@pytest.mark.full
def test_any_model_may_be_the_first_thing_imported():
    """As when vLLM inspects one that is not yet in its cache."""
    code = f"""
        import multiprocessing
        from vllm.model_executor.models.registry import ModelRegistry

        failed = []
        for name in set({SUPPORTED}) & set(ModelRegistry.models):
            load = ModelRegistry.models[name].load_model_cls
            (process := multiprocessing.get_context("fork").Process(target=load)).start()
            process.join()
            failed += [name] * process.exitcode
        print(failed)
    """
    assert last_line(code, env=overlay_on()) == "[]"


def _probe(patch_id):
    return find(load_index(), patch_id).probe()


@pytest.fixture(scope="module", params=["stock", "patched"])
def vllm(request):
    with child(overlay_on() if request.param == "patched" else {}) as call:
        yield request.param, call


# Those that need torch-npu are probed in tests/real_torch_npu/.
@pytest.mark.serving
@pytest.mark.parametrize("patch_id", [patch.id for patch in select(load_index(), RELEASE, ())])
def test_the_probe_sees_the_fault_on_stock_vllm_and_not_once_patched(vllm, patch_id):
    state, call = vllm
    evidence = call(_probe, patch_id)
    assert evidence.detail
    assert evidence.needed == (state == "stock"), evidence.detail
