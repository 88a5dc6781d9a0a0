"""Implements hyper-connections: the residual is several streams, which each block mixes anew.

Streams are [T, hc_mult, hidden]. All of this is plain torch in float32, as torch_npu's operators
for it serve neither the A2 nor the A3.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PretrainedConfig


def float32_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)


class HyperHead(nn.Module):
    """Joins the streams into one, with shares that each token's own streams decide."""

    def __init__(self, text: PretrainedConfig, num_logits: int = 0, num_scales: int = 1) -> None:
        super().__init__()
        self._count, self._eps, self._norm_eps = text.hc_mult, text.hc_eps, text.rms_norm_eps
        self.fn = float32_parameter(num_logits or self._count, self._count * text.hidden_size)
        self.base = float32_parameter(num_logits or self._count)
        self.scale = float32_parameter(num_scales)

    def forward(self, streams: Tensor) -> Tensor:
        return self._join(streams)[0]

    def _join(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the joined streams, and the logits that follow those of their shares."""
        wide, count = streams.float(), self._count
        flat = wide.flatten(1)
        inverse_rms = flat.square().mean(1, keepdim=True).add_(self._norm_eps).rsqrt_()
        logits = functional.linear(flat, self.fn).mul_(inverse_rms)
        shares = torch.addcmul(self.base[:count], logits[:, :count], self.scale[:1]).sigmoid_()
        joined = shares.add_(self._eps)[:, None] @ wide
        return joined[:, 0].to(streams.dtype), logits[:, count:]


class HyperConnection(HyperHead):
    """Runs a block on the joined streams, and adds its output to a mixture of them."""

    def __init__(self, text: PretrainedConfig) -> None:
        super().__init__(text, num_logits=(2 + text.hc_mult) * text.hc_mult, num_scales=3)
        self._iterations = text.hc_sinkhorn_iters

    def forward(self, streams: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:  # type: ignore[override]
        joined, logits = self._join(streams)
        out, count = block(joined), self._count
        gains = torch.addcmul(self.base[count : 2 * count], logits[:, :count], self.scale[1:2])
        mixing = torch.addcmul(self.base[2 * count :], logits[:, count:], self.scale[2:])
        mixed = self._sinkhorn(mixing.unflatten(1, (count, count))).mT @ streams.float()
        return mixed.addcmul_(gains.sigmoid_()[..., None], out.float()[:, None], value=2).to(
            out.dtype
        )

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        """Make each token's matrix doubly stochastic, by dividing columns and rows in turn.

        After the first division no sum is near 0. Adding hc_eps to each would change a result by
        a few millionths, and take half as many launches again.
        """
        matrix = logits.softmax(2).add_(self._eps)
        matrix /= matrix.sum(1, keepdim=True).add_(self._eps)
        for dim in (2, 1) * (self._iterations - 1):
            matrix /= matrix.sum(dim, keepdim=True)
        return matrix
