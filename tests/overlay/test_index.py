"""The patches themselves: their index and their listing."""

import pytest

from ascend_overlay.patches import INDEX
from ascend_overlay.patching.index import load_index
from ascend_overlay.runner.admission.compared import compared
from ascend_overlay.version_gates.records import supported_releases
from tests.support.processes import ROOT, command, last_line, overlay_on


def test_the_index_and_the_folders_agree():
    files = {path for path in (ROOT / "patches").glob("*/*.py") if path.stem != "__init__"}
    assert sorted(INDEX) == sorted(f"{path.parent.name}.{path.stem}" for path in files)
    names = [f"{patch.family}.{patch.id}".replace("-", "_") for patch in load_index()]
    assert names == list(INDEX)


def test_every_patch_covers_a_supported_release():
    stale = [str(p.file) for p in load_index() if not any(map(p.covers, supported_releases()))]
    assert not stale, f"delete {', '.join(stale)}, and their lines in INDEX"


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
        for name in set({list(compared())}) & set(ModelRegistry.models):
            load = ModelRegistry.models[name].load_model_cls
            (process := multiprocessing.get_context("fork").Process(target=load)).start()
            process.join()
            failed += [name] * process.exitcode
        print(failed)
    """
    assert last_line(code, env=overlay_on()) == "[]"
