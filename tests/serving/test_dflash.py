"""What DFlash has beyond the other drafters: long blocks, and variants that are not served."""

import json
from types import SimpleNamespace

import pytest

from ascend_overlay.errors import OverlayError
from tests.support import harness, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.drafting import OPTIONS, assert_drafts_agree, recorded
from tests.support.drafts import save_pair
from tests.support.models import random_prompts


def _graph_sizes(worker):
    runner = worker.model_runner
    return runner.graph_runner.sizes, runner.drafter.graphs.sizes


@pytest.mark.full
def test_fifteen_drafts_for_a_hybrid(driver, tmp_path):
    """The A2's gated delta operator takes them in three calls, and a draft's layer has a window."""
    folder, config = save_pair("dflash", "qwen3.5", tmp_path)
    config["num_speculative_tokens"] = 15
    options = OPTIONS | {"cudagraph_capture_sizes": [32], "num_gpu_blocks_override": 128}
    with harness.load(driver("sim-a2"), folder, speculative_config=config, **options) as call:
        assert call(offline.in_worker, _graph_sizes) == ([2], [2])
        prompts = random_prompts([3, 118], seed=0)
        answers, proposals = call(recorded, _generate_mostly_right, prompts, 20)
        assert call(speculation.acceptance)[1] > 25
    assert_agrees(folder, answers, exact=False)
    llm = SimpleNamespace(device="sim-a2", method="dflash", folder=folder)
    assert_drafts_agree(llm, answers, proposals)


def _generate_mostly_right(prompts, max_tokens):
    return speculation.generate(prompts, max_tokens, accuracy=0.92)


def test_another_kind_of_draft_is_refused_by_name(driver, tmp_path):
    folder, config = save_pair("dflash", "qwen3", tmp_path)
    file = folder / "draft" / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"architectures": ["DFlash2DraftModel"]})
    )
    config["num_speculative_tokens"] = 3
    with pytest.raises(OverlayError, match=r"is a DFlash2DraftModel.*Use a DFlashDraftModel"):
        driver("cpu")(offline.start, str(folder), speculative_config=config, **OPTIONS)
