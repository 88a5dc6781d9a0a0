"""Trials of the layers around attention."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import ExpertKernel, LinearKernel, Pair
from ascend_overlay.devices.ops.samples import Outcome, Samples

_TOKENS = 19  # no multiple of any tile
_EPSILON = 0.25  # large enough that ignoring it shows
_MAX_EXPERTS = 24  # more than get a token


class LayerTrials(Samples):
    def linear(self, kernel: LinearKernel) -> Outcome:
        width = self._shape.hidden_size
        x, weight, bias = self._random(_TOKENS, width), self._random(48, width), self._random(48)
        weight /= 16  # so that the bias counts for something
        prepared = kernel.prepare(self._put(weight))
        return [
            (kernel.apply(self._put(x), prepared, self._put(bias)), x @ weight.T + bias),
            (kernel.apply(self._put(x[:1]), prepared, None), x[:1] @ weight.T),
        ]

    def rms_norm(self, kernel: Callable[..., Tensor]) -> Outcome:
        outcome = []
        # The second is Qwen3's norm of each head; its squares overflow float16.
        for size, scale in ((self._shape.hidden_size,), 1), ((2, self._shape.head_size), 256):
            x, weight = self._random(_TOKENS, *size) * scale, self._random(size[-1])
            outcome.append((kernel(self._put(x), self._put(weight), _EPSILON), _norm(x, weight)))
        return outcome

    def add_rms_norm(self, kernel: Callable[..., Pair]) -> Outcome:
        x, residual = self._random(2, _TOKENS, self._shape.hidden_size)
        weight = self._random(self._shape.hidden_size)
        normed, total = kernel(self._put(x), self._put(residual), self._put(weight), _EPSILON)
        return [(normed, _norm(x + residual, weight)), (total, x + residual)]

    def row_max_abs(self, kernel: Callable[[Tensor], Tensor]) -> Outcome:
        """The device itself makes the overflows, so they are inf and NaN only if it has those."""
        outcome = []
        for dtype in self._shape.dtype, torch.float32:  # the second is for logits
            x, largest = self._random(_TOKENS, self._shape.hidden_size), torch.finfo(dtype).max
            x[0, -1], x[1, 0], x[2, 5] = 0.75 * largest, -0.75 * largest, 0.75 * largest
            doubled = self._move(x.to(dtype)) * 2
            doubled[2] -= doubled[2].clone()
            found, expected = kernel(doubled).cpu(), doubled.cpu().float().abs().amax(-1, True)
            outcome += [(found[3:], expected[3:]), (found < largest, (expected < largest).float())]
        return outcome

    def swiglu(self, kernel: Callable[..., Tensor]) -> Outcome:
        gate, up = self._random(2, _TOKENS, self._shape.intermediate_size)
        return [(kernel(self._put(torch.cat((gate, up), 1))), gate * gate.sigmoid() * up)]

    def rotary(self, kernel: Callable[..., Pair]) -> Outcome:
        query, key, _ = self._projections(_TOKENS)
        angles = self._random(_TOKENS, self._shape.head_size // 2)
        turn = torch.polar(torch.ones_like(angles), angles)
        cos, sin = turn.real.repeat(1, 2), turn.imag.repeat(1, 2)
        found = kernel(*map(self._put, (query, key, cos, sin)))
        turned = (torch.complex(*x.chunk(2, -1)) * turn[:, None] for x in (query, key))
        return list(zip(found, (torch.cat((z.real, z.imag), -1) for z in turned), strict=True))

    def experts(self, kernel: ExpertKernel) -> Outcome:
        layer = self._shape.experts
        assert layer
        count = min(layer.experts, _MAX_EXPERTS)
        hidden, width = _smaller(self._shape.hidden_size), _smaller(layer.width)
        gate_up = self._random(count, 2 * width, hidden, scale=hidden**-0.5)
        down = self._random(count, hidden, width, scale=width**-0.5)
        prepared = kernel.prepare(self._put(gate_up)), kernel.prepare(self._put(down))
        outcome = []
        for tokens in _TOKENS, 1:
            x = self._random(tokens, hidden)
            scores = self._random(tokens, 2 * count if layer.use_ep else count)
            scores[-1, 0] = 4  # so that some expert here is chosen
            topk_weights, chosen = scores.sigmoid().topk(min(layer.top_k, scores.shape[1]))
            gate, up = torch.einsum("th,eoh->teo", x, gate_up).chunk(2, -1)
            every = torch.einsum("tew,ehw->teh", gate * gate.sigmoid() * up, down)
            mix = torch.zeros_like(scores).scatter(1, chosen, topk_weights)[:, :count]
            routing = self._move(topk_weights), self._move(chosen.clamp(max=count).int())
            found = kernel.apply(self._put(x), *prepared, *routing)
            outcome.append((found, (every * mix[..., None]).sum(1)))
        return outcome


def _smaller(size: int) -> int:
    """As well or as badly aligned as `size`."""
    return min(size, 256 + size % 64)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return x / ((x * x).mean(-1, keepdim=True) + _EPSILON).sqrt() * weight
