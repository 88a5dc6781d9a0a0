"""Trials of a recurrent layer's convolution and scan, against the recurrence token by token."""

import numpy as np
import torch
from torch.nn import functional

from ascend_overlay.devices.batch import StateBatch
from ascend_overlay.devices.kernels import ConvolutionKernel, ScanInputs, ScanKernel
from ascend_overlay.devices.ops.samples import Outcome, Samples


class RecurrentTrials(Samples):
    def convolve(self, kernel: ConvolutionKernel) -> Outcome:
        return self.convolution(kernel, [1, 2, 19])

    def scan_decode(self, kernel: ScanKernel) -> Outcome:
        return self.scan(kernel, [1, 1, 1])

    def scan_prefill(self, kernel: ScanKernel) -> Outcome:
        return self.scan(kernel, [2, 70])

    def convolution(self, kernel: ConvolutionKernel, lengths: list[int]) -> Outcome:
        assert self._shape.recurrent
        width, channels = self._shape.recurrent.conv_width, 80
        batch = self._spread(lengths)
        x, weight = self._random(sum(lengths), channels), self._random(channels, width)
        bias, states = self._random(channels), self._random(len(lengths) + 1, width - 1, channels)
        cache = self._put(states)
        found = kernel(batch)(self._put(x), self._put(weight), self._put(bias), cache)
        expected = []
        for block, new in zip(batch.blocks, x.split(lengths), strict=True):
            whole = torch.cat((states[block], new))
            total = (whole.unfold(0, width, 1) * weight).sum(-1) + bias
            expected.append(total * total.sigmoid())
            states[block] = whole[len(new) :]
        return [(found, torch.cat(expected)), (cache, states)]

    def scan(self, kernel: ScanKernel, lengths: list[int]) -> Outcome:
        layer = self._shape.recurrent
        assert layer
        batch, tokens, heads = self._spread(lengths), sum(lengths), layer.value_heads
        directions = self._random(2, tokens, layer.key_heads, layer.key_size)
        query, key = self._rounded(functional.normalize(directions, dim=-1))
        value = self._random(tokens, heads, layer.value_size)
        log_decay = self._random(tokens, heads).abs() * -0.1
        beta = self._rounded(self._random(tokens, heads).sigmoid())
        states = self._random(len(lengths) + 1, heads, layer.value_size, layer.key_size, scale=0.2)
        cache = self._move(states.to(layer.state_dtype, copy=True))
        found = kernel(batch)(
            ScanInputs(
                self._put(query),
                self._put(key),
                self._put(value),
                self._move(log_decay),
                self._put(beta) if layer.delta_rule else None,
                cache,
            )
        )
        query, key = (x.repeat_interleave(heads // layer.key_heads, 1) for x in (query, key))
        expected = torch.empty_like(value)
        for t, block in enumerate(batch.blocks.repeat(lengths)):
            state, update = states[block] * log_decay[t, :, None, None].exp(), value[t]
            if layer.delta_rule:
                update = beta[t, :, None] * (update - torch.einsum("hvk,hk->hv", state, key[t]))
            states[block] = state + torch.einsum("hv,hk->hvk", update, key[t])
            expected[t] = torch.einsum("hvk,hk->hv", states[block], query[t])
        return [(found, expected), (cache, states)]

    def _spread(self, lengths: list[int]) -> StateBatch:
        """One block is left over, which must stay as it is."""
        blocks = torch.randperm(len(lengths) + 1, generator=self._generator)[1:]
        return StateBatch(np.array(lengths), blocks.numpy())
