"""Uses all that a device offers, whether or not serving would choose it."""

import torch

from ascend_overlay.devices.trials import Trials


@torch.inference_mode()
def exercise(device, shape):
    """Each candidate runs its trial, so a new one is covered. Add what is no candidate here."""
    trials = Trials(device, shape)
    for role, candidates in device.candidates(shape).items():
        for candidate in candidates:
            try:
                getattr(trials, role)(candidate.kernel)
            except RuntimeError as error:
                # The simulator takes only the sizes that are documented.
                if candidate.documented or "simulated NPU" not in str(error):
                    raise
    blocks = device.allocate_blocks(4, shape)
    device.write_blocks(blocks, [3], device.read_blocks(blocks, [0]).cpu())
    device.copy_blocks(blocks, [0, 1], [1, 2])
    device.zero_blocks(blocks, [2])
