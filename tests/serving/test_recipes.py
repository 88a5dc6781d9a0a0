"""The launch recipes in docs/recipes.md pass `plan`'s checks of flags, on their own chip."""

import re
import shlex

import pytest

from tests.support.processes import ROOT

DEVICES = {"310P": "sim-310p", "A2": "sim-a2", "A3": "sim-a2"}


def _findings(words):
    from ascend_overlay.plan.review import review

    result = review(words, True, None)
    return [str(each) for each in (*result.blockers, *result.ignored)]


@pytest.mark.parametrize("chip", DEVICES)
def test_a_recipe_has_no_blocker_and_no_ignored_setting(driver, chip):
    page = (ROOT / "docs" / "recipes.md").read_text().replace("\\\n", "")
    section = page.split(f"\n## {chip}\n")[1].split("\n## ")[0]
    lines = re.findall(r"(?m)^ASCEND_OVERLAY=1 (.*)", section)
    assert len(lines) == section.count("vllm serve") > 0
    for line in lines:
        assert driver(DEVICES[chip])(_findings, shlex.split(line)) == [], line
