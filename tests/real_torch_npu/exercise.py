"""Uses all that a device offers, whether or not serving would choose it."""

import torch

from ascend_overlay.devices.verification.selftest import cases_for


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
