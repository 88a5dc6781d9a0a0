"""Uses all that a device offers, whether or not serving would choose it."""

from functools import partial

import torch

from ascend_overlay.devices.batch import UploadedBatch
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
