"""Small runs of each kernel, beside the answer worked out on the host in float32.

The answers are written out here, apart from every candidate, plain torch included.
"""

from ascend_overlay.devices.trials.attention import AttentionTrials
from ascend_overlay.devices.trials.latent import LatentTrials
from ascend_overlay.devices.trials.layers import LayerTrials
from ascend_overlay.devices.trials.quantized import QuantizedTrials
from ascend_overlay.devices.trials.recurrent import RecurrentTrials
from ascend_overlay.devices.trials.samples import Outcome

__all__ = ["Outcome", "Trials"]


class Trials(LayerTrials, AttentionTrials, LatentTrials, QuantizedTrials, RecurrentTrials):
    """One method for each field of Kernels."""
