"""Our quantized layers and experts on the real torch_npu: int4's layout, and their capture."""

import pytest
import torch

from tests.real_torch_npu.hosts import NEW_TOKENS, PROMPTS
from tests.support.exports import build_at_random
from tests.support.models import tiny_config


def _both_packings():
    """torch_npu packs on the host, so its numbers are real with no CANN."""
    import torch_npu

    from ascend_overlay.devices.kernels import QuantWeight
    from ascend_overlay.devices.npu.ascend_a2 import int4

    weight = torch.randint(-8, 8, (24, 256), generator=torch.Generator().manual_seed(0))
    stored = (weight[0::2] % 16 + weight[1::2] * 16).to(torch.int8)  # as ModelSlim writes it
    ours = int4.pack(QuantWeight(stored, torch.ones(24)), by_group=True).weight
    theirs = torch_npu.npu_convert_weight_to_int4pack(weight.T.int().contiguous().npu())
    return ours.tolist(), theirs.cpu().tolist()


def test_int4_is_packed_as_torch_npu_packs_it(with_card):
    ours, theirs = with_card("a2").on_card(_both_packings)
    assert ours == theirs


@pytest.mark.parametrize("chip", ["310p", "a2"])
@pytest.mark.parametrize(
    "label",
    [
        "W4A8_DYNAMIC",
        *(pytest.param(each, marks=pytest.mark.full) for each in ("W8A8", "W8A8_DYNAMIC", "FLOAT")),
    ],
)
def test_experts_are_captured_with_no_error_and_no_cpu_fallback(with_card, tmp_path, chip, label):
    sizes = {"dtype": "float16", "mlp_only_layers": [0], "architectures": ["Qwen3MoeForCausalLM"]}
    build_at_random(tmp_path, tiny_config("qwen3-moe", **sizes), label)
    host = with_card(chip)
    host.take_log()
    with host.engine(tmp_path, "Unconfirmed", additional_config={"choice": 0}):
        answers = host.generate()
        report = host.ask_worker("report")
    assert [len(answer.tokens) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
    assert report["replays"]
    assert host.take_fallbacks() == []
