"""Published models start at their real sizes, and docs/fits.md has what `plan` says of them."""

import os

import pytest

from ascend_overlay.plan.sizing import search
from ascend_overlay.plan.sizing.result import USUAL_GIB
from tests.support.processes import ROOT
from tests.support.published import PUBLISHED

PAGE = ROOT / "docs" / "fits.md"
CHIPS = {"310p": "310P", "a2": "A2", "a3": "A3"}
CASES = [(name, chip) for name, model in PUBLISHED.items() for chip in model.flags]
IN_CI = ("Qwen3-32B-W8A8", "310p")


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


def _rewrite(row):
    """Put a row into the table that ends the page, in the order of the cases."""
    head, rule, table = PAGE.read_text().rpartition("---|\n")
    rows = [row, *table.splitlines()]
    kept = (next((x for x in rows if x.startswith(_start_of_row(*case))), "") for case in CASES)
    PAGE.write_text(head + rule + "".join(f"{each}\n" for each in kept if each))


@pytest.mark.parametrize(
    ("name", "chip"),
    [pytest.param(*case, marks=[] if case == IN_CI else pytest.mark.full) for case in CASES],
)
def test_a_published_model_starts_with_its_usual_flags(driver, tmp_path, name, chip):
    model, call = PUBLISHED[name], driver("sim-310p" if chip == "310p" else "sim-a2")

    sizes = call(search.plan, model.serve_args(tmp_path, chip), chip, USUAL_GIB[chip])

    assert not sizes.blockers
    assert sizes.graphs, sizes.warnings
    # The embedding and any scales come on top, and some layers are on every device.
    held = sum(sizes.weight_bytes) * model.devices(chip) / len(sizes.weight_bytes)
    assert 0.98 < held / model.stored_bytes(chip) < 1.3
    if os.environ.get("REWRITE_FITS"):
        _rewrite(_row(name, chip, sizes))
    assert _row(name, chip, sizes) in PAGE.read_text(), "Run `make fits`."


def test_the_page_has_a_row_for_each_case():
    assert [case for case in CASES if _start_of_row(*case) not in PAGE.read_text()] == []
