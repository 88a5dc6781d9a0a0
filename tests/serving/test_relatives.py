"""GLM, MiniMax and Mixtral. Their layers are those of `test_families`, so one pass covers each."""

import pytest

from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import CHUNK, DEVICES, case, running
from tests.support import harness, offline
from tests.support.models import random_prompts
from tests.support.relatives import RELATIVES

REFUSED = {("sim-310p", "glm5"), ("sim-310p", "glm5-shared")}
CASES = [
    # Two of GLM-5.1's layers are those of GLM-5.
    case(device, name, full=name == "glm5", serving=(device, name) == ("cpu", "glm5-shared"))
    for name in RELATIVES
    for device in DEVICES
    if (device, name) not in REFUSED
]


@pytest.mark.parametrize("way", CASES)
def test_chunks_prefix_cache_preemption_and_graphs(driver, checkpoint, way):
    device, name = way
    options = {"block_size": 128, "num_gpu_blocks_override": 5, "cudagraph_capture_sizes": [4]}
    options |= {"max_num_seqs": 4}
    with running(driver(device), device, name, checkpoint(name), harness.load, **options) as llm:
        # A sparse layer selects 128 of these tokens.
        (long,) = random_prompts([CHUNK + 100], seed=0)
        cold, warm = (llm.check([long], 8)[0] for _ in range(2))
        assert (cold.cached_tokens, warm.cached_tokens) == (0, 256)
        llm.check(random_prompts([125] * 3, seed=1), 8)  # each outgrows its block
        assert llm.call(offline.preemptions)
        if device != "cpu":
            ran = llm.call(offline.in_worker, offline.take_counters)["kernels"]
            attention = "npu_sparse_flash_attention" if "glm5" in name else "_npu_paged_attention"
            assert {attention, "npu_grouped_matmul"} <= set(ran)
            assert_replays_like_eager_steps(llm, [long, *random_prompts([3], seed=2)], 4)
