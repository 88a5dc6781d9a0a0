"""Each decode kernel is captured, updated and replayed on the real torch_npu."""

import numpy as np
import pytest
import torch

from tests.real_torch_npu.cann import take_counts

LAYERS, TOKENS, BLOCK = 3, 4, 128


@torch.inference_mode()
def _replay_each_candidate(role, window):
    from ascend_overlay.devices.kernels import AttentionInputs, QuantParams
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.kv_cache.allocation import allocate_layer
    from ascend_overlay.runner.attention.base import Columns
    from ascend_overlay.runner.attention.decode_rows import DecodeRows
    from tests.devices.shapes import candidates, shape_for

    device, rows, int8 = current_device(), DecodeRows(BLOCK, [window]), role == "int8_decode"
    shape = shape_for(device, head_size=128, block_size=BLOCK, window=window)
    page = shape.page._replace(dtype=torch.int8) if int8 else shape.page
    query, key = (torch.zeros(TOKENS, n, 128, dtype=shape.dtype, device="npu") for n in (4, 2))
    ranges = [QuantParams(*torch.ones(2, 256, device="npu"))] * 2 * int8
    cache = allocate_layer(device, (page, page), num_blocks=2)
    inputs = AttentionInputs(query, key, key, torch.empty_like(query), cache, 1.0, ranges)
    host = np.ones((rows.max_rows(512), TOKENS), np.int32)
    columns, counts = Columns(host, device.upload(host, torch.int32)), []
    for candidate in candidates(device, role, shape)[:-1]:

        def layers(kernel=candidate.kernel):
            attend = kernel(*rows.unpack(columns)[1])
            for _ in range(LAYERS):
                attend(inputs)
            return inputs.out

        layers()
        graph = device.graph_capturer()(layers)
        take_counts()
        graph.replay()
        counts.append(take_counts())
    return counts


@pytest.mark.parametrize(
    ("chip", "role", "window"),
    [
        *((chip, "decode", None) for chip in ("310p", "a2")),
        *((chip, "windowed_decode", 40) for chip in ("310p", "a2")),
        ("a2", "int8_decode", None),
    ],
)
def test_a_replay_updates_each_layer_on_the_a2_and_never_waits(with_card, chip, role, window):
    host = with_card(chip)
    host.take_log()
    by_candidate = host.on_card(_replay_each_candidate, role, window)
    assert by_candidate
    for counts in by_candidate:
        assert (counts.replays, counts.waits, counts.uploads) == (1, 0, 0)
        assert counts.replayed >= LAYERS
        assert counts.updates == LAYERS * (chip == "a2")
    assert host.take_fallbacks() == []
