"""GLM, MiniMax and Mixtral. Their layers are those of `test_families`, so one pass covers each."""

import pytest

from tests.serving.scenarios import DEVICES, ONE_PASS, case, check_in_one_pass, running
from tests.support import harness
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
    options = ONE_PASS | {"num_gpu_blocks_override": 5}
    with running(driver(device), device, name, checkpoint(name), harness.load, **options) as llm:
        ran = check_in_one_pass(llm)["kernels"]
    if device != "cpu":
        attention = "npu_sparse_flash_attention" if "glm5" in name else "_npu_paged_attention"
        assert {attention, "npu_grouped_matmul"} <= set(ran)
