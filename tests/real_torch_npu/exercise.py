"""Uses all that a device offers, whether or not serving would choose it."""

import torch

from ascend_overlay.devices.ops import Trials
from ascend_overlay.devices.verification.selftest import shapes_for


@torch.inference_mode()
def exercise(device):
    """Each candidate runs its trial at the selftest's shapes, so a new one is covered."""
    done = set()
    for shape in shapes_for(device):
        _run_trials(device, shape, done)


def _run_trials(device, shape, done):
    trials = Trials(device, shape)
    for role, candidates in device.candidates(shape).items():
        for candidate in candidates:
            if (role, candidate.name, shape.experts) in done:
                continue
            try:
                getattr(trials, role)(candidate.kernel)
            except RuntimeError as error:
                # The simulator takes only the sizes that are documented.
                if candidate.documented or "simulated NPU" not in str(error):
                    raise
            else:
                done.add((role, candidate.name, shape.experts))
