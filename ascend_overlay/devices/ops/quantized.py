"""Trials of the products with quantized weights."""

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantKernel, QuantWeight
from ascend_overlay.devices.ops.samples import Outcome, Samples

_TOKENS, _OUTPUTS = 19, 48


class QuantizedTrials(Samples):
    def static_linear(self, kernel: QuantKernel) -> Outcome:
        """The range is narrow enough that some inputs are clamped."""
        x, weight, scale = self._operands(128)
        step, offset = torch.tensor([0.0173]), torch.tensor([-9.0])
        int_bias = (self._random(_OUTPUTS) * 2**17).int()
        rounded = (x / step + offset).round().clamp(-128, 127)
        expected = (rounded @ weight.T + int_bias) * scale * step
        return self._both_sizes(
            kernel,
            x,
            QuantWeight(weight.to(torch.int8), scale * step, step, offset, int_bias),
            expected,
        )

    def dynamic_linear(self, kernel: QuantKernel) -> Outcome:
        x, weight, scale = self._operands(128)
        expected = _rounded_by_token(x) @ weight.T * scale
        return self._both_sizes(kernel, x, QuantWeight(weight.to(torch.int8), scale), expected)

    def weight_only_linear(self, kernel: QuantKernel) -> Outcome:
        x, weight, scale = self._operands(128)
        return self._both_sizes(
            kernel, x, QuantWeight(weight.to(torch.int8), scale), x @ weight.T * scale
        )

    def int4_linear(self, kernel: QuantKernel) -> Outcome:
        x, weight, scale = self._operands(8)
        packed = (weight[0::2] % 16 + weight[1::2] * 16).to(torch.int8)
        expected = _rounded_by_token(x) @ weight.T * scale
        return self._both_sizes(kernel, x, QuantWeight(packed, scale), expected)

    def dynamic_experts(self, kernel: QuantKernel) -> Outcome:
        (x, *_), weights, scales = zip(*(self._operands(128) for _ in range(3)), strict=True)
        matrices = QuantWeight(torch.stack(weights).to(torch.int8), torch.stack(scales))
        sizes = [5, 0, _TOKENS - 5]
        parts = zip(_rounded_by_token(x).split(sizes), weights, scales, strict=True)
        expected = torch.cat([rows @ weight.T * scale for rows, weight, scale in parts])
        prepared = kernel.prepare(matrices.to(self._device.torch_device))
        ends = self._move(torch.tensor(sizes).cumsum(0))
        return [(kernel.apply(prepared, self._put(x), ends), expected)]

    def _operands(self, bound: int) -> tuple[Tensor, Tensor, Tensor]:
        width = self._shape.hidden_size
        x = self._rounded(self._random(_TOKENS, width) * torch.linspace(0.5, 2, _TOKENS)[:, None])
        weight = torch.randint(-bound, bound, (_OUTPUTS, width), generator=self._generator)
        return x, weight.float(), (self._random(_OUTPUTS).abs() + 0.5) / (bound * width**0.5)

    def _both_sizes(
        self, kernel: QuantKernel, x: Tensor, matrix: QuantWeight, expected: Tensor
    ) -> Outcome:
        prepared = kernel.prepare(matrix.to(self._device.torch_device))
        return [(kernel.apply(self._put(x[:n]), prepared), expected[:n]) for n in (_TOKENS, 1)]


def _rounded_by_token(x: Tensor) -> Tensor:
    step = x.abs().amax(1, keepdim=True) / 127
    return (x / step).round() * step
