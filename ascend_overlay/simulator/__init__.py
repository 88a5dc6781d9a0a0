"""Simulates an Ascend NPU and torch_npu in host memory, with real numbers and strict checks.

It shares no code with the callers that it checks. Importing this package does not import torch.
"""

import os


def install(chip: str) -> None:
    """Give this process a simulated card, such as "310p". A second call does nothing."""
    from ascend_overlay.simulator import installer

    installer.install(chip, os.environ)
