"""Implements DeepSeek-V4's compressors, and the indexer that selects among compressed rows.

A compressor's state is what each of the last tokens projects to, kept by position like a key. So a
token that is computed again, as after a rejected draft, simply overwrites what it had left.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import QuantizationConfig

from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.deepseek_v4 import Angles
from ascend_overlay.devices.ops.mla import SELECT_TOKENS
from ascend_overlay.devices.shapes import IndexerShape, Page
from ascend_overlay.runner.attention.row_steps import CompressedStep, WindowStep
from ascend_overlay.runner.attention.rows import RowCache, RowLayout, Rows
from ascend_overlay.runner.models.deepseek_v4.config import SPARSE_RATIO, rows_per_block
from ascend_overlay.runner.models.deepseek_v4.hyper_connections import float32_parameter
from ascend_overlay.runner.models.deepseek_v4.rotary import Rotary


class Tokens(NamedTuple):
    """Holds what one attention layer knows of a step's tokens."""

    hidden: Tensor
    query_latent: Tensor
    positions: Tensor
    angles: Angles
    open: Callable[[RowCache], Rows]


def replicated(
    inputs: int, outputs: int, quant_config: QuantizationConfig | None, prefix: str
) -> ReplicatedLinear:
    return ReplicatedLinear(
        inputs, outputs, bias=False, quant_config=quant_config, prefix=prefix, return_bias=False
    )


class Compressor(nn.Module):
    """Pools every `ratio` tokens into one row, with a softmax over the tokens for each channel.

    At the sparse ratio a token projects to two halves. Its first goes into the next row.
    """

    def __init__(
        self, config: VllmConfig, prefix: str, ratio: int, size: int, rotary: Rotary
    ) -> None:
        super().__init__()
        text, dtype = config.model_config.hf_text_config, config.model_config.dtype
        self._ratio, self._size, self._halves = ratio, size, 2 if ratio == SPARSE_RATIO else 1
        width, rows = self._halves * size, rows_per_block(config)
        self.wkv = replicated(text.hidden_size, width, config.quant_config, f"{prefix}.wkv")
        self.wgate = replicated(text.hidden_size, width, config.quant_config, f"{prefix}.wgate")
        self.ape = float32_parameter(ratio, width)
        self.norm = RMSNorm(size, text.rms_norm_eps)
        self.rotary = rotary
        self.cache = RowCache(f"{prefix}.cache", RowLayout(Page(rows, 1, size, dtype), ratio))
        # With as many bytes a block as the rows have, the two can share tensors.
        states = Page(rows * size // (2 * width), 1, 2 * width, dtype)
        self.state = RowCache(f"{prefix}.state", RowLayout(states, ratio, self._halves * ratio))

    def forward(self, tokens: Tokens) -> Rows[CompressedStep]:
        """Keep the tokens' states and the rows that they complete, and return the cache of rows."""
        state: Rows[WindowStep] = tokens.open(self.state)
        cache: Rows[CompressedStep] = tokens.open(self.cache)
        state.write(torch.cat((self.wkv(tokens.hidden), self.wgate(tokens.hidden)), 1))
        if state.step.has_closing:
            windows = state.step.windows
            values, gates = map(self._by_token, windows.read(state.blocks).chunk(2, -1))
            scores = gates + self._by_token(self.ape.expand(self._halves, -1, -1).flatten(0, 1))
            shares = scores.masked_fill_(windows.hidden[..., None], -torch.inf).softmax(1)
            rows = self.norm(shares.mul_(values).sum(1).to(values.dtype))
            starts = (state.step.closing(tokens.positions) + (1 - self._ratio)).clamp_(min=0)
            cache.write(self.rotary(rows[:, None], self.rotary.angles(starts))[:, 0])
        return cache

    def _by_token(self, windows: Tensor) -> Tensor:
        """Take from [..., tokens, width] the half with which each token enters the row."""
        if self._halves == 1:
            return windows
        ratio, size = self._ratio, self._size
        return torch.cat((windows[..., :ratio, :size], windows[..., ratio:, size:]), -2)


class Indexer(nn.Module, KernelUser):
    """Scores the compressed rows by small keys of its own. Every worker has all of its heads."""

    def __init__(self, config: VllmConfig, prefix: str, rotary: Rotary) -> None:
        super().__init__()
        text = config.model_config.hf_text_config
        heads, size = text.index_n_heads, text.index_head_dim
        self._shape = IndexerShape(
            config.model_config.dtype, heads, size, text.index_topk, rows_per_block(config)
        )
        self.wq_b = replicated(
            text.q_lora_rank, heads * size, config.quant_config, f"{prefix}.wq_b"
        )
        self.weights_proj = replicated(text.hidden_size, heads, None, f"{prefix}.weights_proj")
        self.compressor = Compressor(config, f"{prefix}.compressor", SPARSE_RATIO, size, rotary)

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        self._select = resolver.resolve(SELECT_TOKENS, self._shape)

    def forward(self, tokens: Tokens) -> Tensor:
        """Return each token's rows, followed by -1s. Scaling the scores would change no choice."""
        keys = self.compressor(tokens)
        query = self.wq_b(tokens.query_latent).unflatten(1, (self._shape.num_heads, -1))
        query = self.compressor.rotary(query, tokens.angles)
        select = keys.step.selection(self._select)
        return select(query, self.weights_proj(tokens.hidden), keys.blocks)
