"""Published models start at their real sizes, and docs/fits.md has what `plan` says of them."""

import os
from importlib.metadata import version

import pytest

from ascend_overlay.plan.sizing.result import USUAL_GIB
from ascend_overlay.plan.task import review_and_size
from ascend_overlay.version_gates.records import supported_releases
from tests.support.processes import ROOT
from tests.support.published import PUBLISHED

PAGE = ROOT / "docs" / "fits.md"
CHIPS = {"310p": "310P", "a2": "A2, A3"}
REFUSED = {
    ("DeepSeek-V3.2-W8A8", "310p"): "Sparse MLA needs the compressed cache",
    ("DeepSeek-V4-Flash-W8A8", "310p"): "310P cannot serve",
}
CASES = [(x, y) for x in PUBLISHED for y in CHIPS if y in PUBLISHED[x].flags or (x, y) in REFUSED]
IN_CI = ("Qwen3-32B-W8A8", "310p")


def _plan(serve_args, chip):
    found, sizes = review_and_size(["vllm", "serve", *serve_args], chip, USUAL_GIB[chip])
    return found.blockers, sizes


def _start_of_row(name, chip):
    return f"| {name} | {CHIPS[chip]} |"


def _row(name, chip, sizes):
    model = PUBLISHED[name]
    cells = (
        model.devices(chip),
        f"`{model.flags[chip]}`",
        f"{max(sizes.weight_bytes) / 2**30:.2f}",
        f"{sizes.cache_tokens:,}",
        sizes.graphs[-1],
    )
    return _start_of_row(name, chip) + "".join(f" {cell} |" for cell in cells)


def _require_row(row):
    if os.environ.get("REWRITE_FITS"):
        _rewrite(row)
    assert row in PAGE.read_text(), "Run `make fits`."


def _require_nearly(name, chip, sizes):
    """An older release has other code for some models, with other buffers, as the page says."""
    (row,) = (x for x in PAGE.read_text().splitlines() if x.startswith(_start_of_row(name, chip)))
    stated = [float(cell.replace(",", "")) for cell in row.split("|")[-4:-1]]
    found = max(sizes.weight_bytes) / 2**30, sizes.cache_tokens, sizes.graphs[-1]
    assert found == pytest.approx(stated, rel=0.005)


def _rewrite(row):
    """Put a row into the table that ends the page, in the order of the cases."""
    head, rule, table = PAGE.read_text().rpartition("---|\n")
    rows = [row, *table.splitlines()]
    kept = (next((x for x in rows if x.startswith(_start_of_row(*case))), "") for case in CASES)
    PAGE.write_text(head + rule + "".join(f"{each}\n" for each in kept if each))


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        pytest.param(*x, marks=[] if x == IN_CI else pytest.mark.full)
        for x in CASES
        if x not in REFUSED
    ],
)
def test_a_published_model_starts_with_its_usual_flags(driver, tmp_path, name, chip):
    model = PUBLISHED[name]

    blockers, sizes = driver(f"sim-{chip}")(_plan, model.serve_args(tmp_path, chip), chip)

    assert not blockers
    assert sizes.graphs, sizes.warnings
    assert not [each for each in sizes.warnings if "failed its trial" in each]
    attention = "decode", "prefill", "chunked_prefill"
    assert not [role for role in attention if "torch" in sizes.kernels.get(role, ())]
    # The embedding and any scales come on top, and some layers are on every device.
    held = sum(sizes.weight_bytes) * model.devices(chip) / len(sizes.weight_bytes)
    assert 0.98 < held / model.stored_bytes(chip) < 1.3
    if version("vllm") == supported_releases()[-1]:
        _require_row(_row(name, chip, sizes))
    else:
        _require_nearly(name, chip, sizes)


@pytest.mark.full
@pytest.mark.parametrize(("name", "chip"), REFUSED)
def test_a_chip_that_cannot_serve_a_model_refuses_it(driver, tmp_path, name, chip):
    serve_args = [str(PUBLISHED[name].save(tmp_path)), "-tp", "8"]

    blockers, _ = driver(f"sim-{chip}")(_plan, serve_args, chip)

    assert REFUSED[name, chip] in " ".join(each.why for each in blockers if not each.edits)
    _require_row(f"{_start_of_row(name, chip)} Refused | | | | |")


def test_the_page_has_a_row_for_each_case():
    assert [case for case in CASES if _start_of_row(*case) not in PAGE.read_text()] == []
