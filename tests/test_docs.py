"""Each cell of the table of models has a test, and start-up knows that it has."""

import re

from transformers.models.auto import modeling_auto as auto

from ascend_overlay.runner.admission.compared import compared
from tests.serving import (
    test_deepseek_v4,
    test_dense_models,
    test_families,
    test_gemma_and_gpt_oss,
    test_other_tasks,
    test_pooling,
    test_relatives,
    test_two_way_images,
    test_vision,
)
from tests.serving.scenarios import DEVICES
from tests.support.gemma import WITH_PICTURES
from tests.support.models import TINY
from tests.support.pooling import POOLING
from tests.support.processes import ROOT
from tests.support.vision import VISION
from tests.sweep import results


def _architecture(name):
    if name[0].isupper():
        return name
    if entry := (VISION | WITH_PICTURES).get(name):
        return auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[entry[0]]
    if name.endswith("rerank"):
        return auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[POOLING[name][0]]
    if name in POOLING:
        return auto.MODEL_MAPPING_NAMES[POOLING[name][0]]
    return auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[TINY[name][0]]


def _rows():
    for line in (ROOT / "docs" / "models.md").read_text().splitlines():
        family, names, *cells = (*(cell.strip() for cell in line.strip("|").split("|")), "")
        if len(cells) == len(DEVICES) + 1:
            yield from ((family, name, cells) for name in re.findall(r"`(\w+)`", names))


def test_no_architecture_that_ci_runs_is_said_to_be_uncompared():
    assert {name: compared().get(name) for _, name, _ in _rows()} == {x[1]: "" for x in _rows()}


def test_each_cell_is_backed_by_a_test_that_ci_runs():
    files = (
        test_dense_models,
        test_families,
        test_deepseek_v4,
        test_relatives,
        test_gemma_and_gpt_oss,
        test_vision,
        test_two_way_images,
        test_pooling,
        test_other_tasks,
    )
    cases = [case for file in files for case in file.CASES if "smollm2" not in case.id]
    # A mark is all that could keep a case out of CI, and `serving` only adds a release.
    served = [c.values[0][:2] for c in cases if {mark.name for mark in c.marks} <= {"serving"}]
    tested = {(device, _architecture(name)): "Yes" for device, name in served}
    refused = (pair for file in files for pair in getattr(file, "REFUSED", ()))
    tested |= {(device, _architecture(name)): "No" for device, name in refused}
    claimed = {
        (device, name): re.match(r"\w+", cell)[0]
        for _, name, cells in _rows()
        for device, cell in zip(DEVICES, cells, strict=False)
    }
    assert claimed == tested


def test_the_sweeps_table_and_list_are_those_of_its_results_and_have_no_fault():
    found = results.load()
    for file, text in results.generated_files(found).items():
        assert file.read_text() == text, f"Run `make sweep ARGS=--resume` to rewrite {file.name}."
    assert not {name for name, result in found.items() if result.verdict in results.FAULTS}
