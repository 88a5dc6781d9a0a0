"""Small runs of each kernel, beside the answer worked out on the host in float32.

The answers are written out here, apart from every candidate, plain torch included.
"""

from ascend_overlay.devices.ops.attention import AttentionTrials
from ascend_overlay.devices.ops.layers import LayerTrials
from ascend_overlay.devices.ops.mamba import RecurrentTrials
from ascend_overlay.devices.ops.mla import LatentTrials
from ascend_overlay.devices.ops.quantized import QuantizedTrials
from ascend_overlay.devices.ops.samples import Outcome

__all__ = ["Outcome", "Trials"]


class Trials(LayerTrials, AttentionTrials, LatentTrials, QuantizedTrials, RecurrentTrials):
    """One method for each field of Kernels."""
