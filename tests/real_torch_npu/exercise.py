"""Uses all that a device offers, whether or not serving would choose it."""

from functools import partial
from unittest import mock

import torch

from ascend_overlay.devices.batch import UploadedBatch
from ascend_overlay.devices.exchange import ExchangeShape, LocalExperts, Routed
from ascend_overlay.devices.op import NATIVE
from ascend_overlay.devices.ops.mla import INT8_MLA_DECODE, MLA_DECODE
from ascend_overlay.devices.verification.confirm import run_trial
from ascend_overlay.devices.verification.selftest import cases_for

# No model that is served with these tests captures them.
_CAPTURED = (MLA_DECODE, INT8_MLA_DECODE)


@torch.inference_mode()
def exercise(device):
    """Each candidate runs its trial at the selftest's shapes, so a new one is covered."""
    done = set()
    for case in cases_for(device):
        experts = case.model.moe and case.model.moe._replace(dtype=None)
        key = case.op.role, case.candidate.name, experts
        if key in done:
            continue
        try:
            case.run(device)
        except RuntimeError as error:
            # The simulator takes only the sizes that are documented.
            if case.candidate.documented or "simulated NPU" not in str(error):
                raise
        else:
            done.add(key)
            if case.op in _CAPTURED and case.candidate.name != NATIVE:
                kernel = partial(_captured, device, case.candidate.kernel)
                run_trial(device, case.op, case.shape, kernel)


def exercise_dispatch(device):
    """On the simulator, with a group of two in which all that is sent comes straight back."""
    from ascend_overlay.simulator import hccl

    shape = ExchangeShape(torch.float16, hidden_size=64, num_experts=4, top_k=2)
    if not (offer := device.dispatch_offer(shape, 2)):
        return
    group = mock.Mock(size=lambda: 2, rank=lambda: 0, swap_on_host=lambda rows, *counts: rows)
    group._get_backend().get_hccl_comm_name.return_value = "experts"
    ids = torch.tensor([[0, 3], [1, 0], [2, 1]], dtype=torch.int32)
    tokens = torch.ones(3, shape.hidden_size).half(), torch.ones(ids.shape), ids
    tokens = Routed(*(each.to(device.torch_device) for each in tokens))
    with mock.patch.object(hccl, "group_for_experts", return_value=group):
        offer.build(group)(LocalExperts(None, lambda rows, groups: rows), tokens, (3, 3))


def _captured(device, kernel, batch):
    """Prepares as `kernel` does, for a call that is captured and then replayed."""
    on_device = {
        "device_context_lens": device.context_lens_of(batch),
        "device_block_table": device.block_table_of(batch),
    }

    def attend(inputs):
        uploaded = UploadedBatch(**vars(batch), **on_device)
        graph = device.graph_capturer()(lambda: kernel(uploaded)(inputs))
        graph.replay()
        device.synchronize()
        return graph.result

    return attend
