"""Implements DeepSeek-V4's attention: one softmax over a window, compressed rows and a sink."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.native.partial_attention import Partial, attend_to_seen, merge
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.deepseek_v4 import COMPRESSED_DECODE
from ascend_overlay.devices.ops.mla_preprocess import MLA_BY_HEAD
from ascend_overlay.devices.ops.norm import RMS_NORM
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import AttentionShape, MLAShape, RowShape
from ascend_overlay.runner.attention.base import kv_connector_layer_hooks
from ascend_overlay.runner.attention.row_steps import WindowStep
from ascend_overlay.runner.attention.rows import RowCache, RowLayout, Rows
from ascend_overlay.runner.models.deepseek_v4.compressor import (
    Compressor,
    Indexer,
    Tokens,
    replicated,
)
from ascend_overlay.runner.models.deepseek_v4.config import (
    DENSE_RATIO,
    SPARSE_RATIO,
    rows_per_block,
)
from ascend_overlay.runner.models.deepseek_v4.hyper_connections import float32_parameter
from ascend_overlay.runner.models.deepseek_v4.rotary import Rotary


def _load_shard(parameter: nn.Parameter, whole: Tensor) -> None:
    """Load this worker's part of the first dimension."""
    group = get_tp_group()
    default_weight_loader(parameter, whole.chunk(group.world_size)[group.rank_in_group])


class GroupedLinear(nn.Module, KernelUser):
    """Projects each group of heads with a matrix of its own. A worker has whole groups."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(groups, inputs, outputs), requires_grad=False)
        set_weight_attrs(self.weight, {"weight_loader": self._load})

    @staticmethod
    def _load(parameter: nn.Parameter, whole: Tensor) -> None:
        """Load from [all groups * outputs, inputs]."""
        _load_shard(parameter, whole.unflatten(0, (-1, parameter.shape[2])).mT)

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        groups, inputs, outputs = self.weight.shape
        # MLA's projections by head are the same product.
        shape = MLAShape(self.weight.dtype, groups, outputs, 0, inputs, block_size=0)
        self._by_group = resolver.resolve(MLA_BY_HEAD, shape)

    def forward(self, heads: Tensor) -> Tensor:
        return self._by_group(heads.view(-1, *self.weight.shape[:2]), self.weight).flatten(1)


class Attention(nn.Module, KernelUser):
    """Serves a layer of any ratio. Workers divide the heads, and each keeps all of the caches."""

    def __init__(self, config: VllmConfig, prefix: str, ratio: int, rotary: Rotary) -> None:
        super().__init__()
        text, quant_config = config.model_config.hf_text_config, config.quant_config
        hidden, size, ranks = text.hidden_size, text.head_dim, get_tp_group().world_size
        self._ratio, self._norm_eps, self._hidden_size = ratio, text.rms_norm_eps, hidden
        self._shape = AttentionShape(
            dtype=config.model_config.dtype,
            num_heads=text.num_attention_heads // ranks,
            num_kv_heads=1,
            head_size=size,
            block_size=rows_per_block(config),
        )
        all_heads = text.num_attention_heads * size
        options = {"bias": False, "quant_config": quant_config, "return_bias": False}
        self.wq_a = replicated(hidden, text.q_lora_rank, quant_config, f"{prefix}.wq_a")
        self.q_norm = RMSNorm(text.q_lora_rank, self._norm_eps)
        self.wq_b = ColumnParallelLinear(
            text.q_lora_rank, all_heads, prefix=f"{prefix}.wq_b", **options
        )
        self.wkv = replicated(hidden, size, quant_config, f"{prefix}.wkv")
        self.kv_norm = RMSNorm(size, self._norm_eps)
        self.attn_sink = float32_parameter(self._shape.num_heads)
        set_weight_attrs(self.attn_sink, {"weight_loader": _load_shard})
        self.wo_a = GroupedLinear(
            text.o_groups // ranks, all_heads // text.o_groups, text.o_lora_rank
        )
        self.wo_b = RowParallelLinear(
            text.o_groups * text.o_lora_rank, hidden, prefix=f"{prefix}.wo_b", **options
        )
        self.rotary = rotary
        window = RowLayout(self._shape.page, window=text.sliding_window)
        self.window = RowCache(f"{prefix}.window", window)
        if ratio:
            self.compressor = Compressor(config, f"{prefix}.compressor", ratio, size, rotary)
        if ratio == SPARSE_RATIO:
            self.indexer = Indexer(config, f"{prefix}.indexer", rotary)
        self._cache_names = [x.layer_name for x in self.modules() if isinstance(x, RowCache)]
        self.window.profile_with((type(self), ratio), self._profile)

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        shape = self._shape
        norm = resolver.resolve(RMS_NORM, RowShape(shape.dtype, shape.head_size))
        ones = torch.ones(shape.head_size, dtype=shape.dtype, device=resolver.device.torch_device)
        self._norm_heads: Callable[[Tensor], Tensor] = lambda x: norm(x, ones, self._norm_eps)
        if self._ratio == DENSE_RATIO:
            self._decode = resolver.resolve(COMPRESSED_DECODE, shape)

    def forward(self, positions: Tensor, hidden: Tensor) -> Tensor:
        if self.window.has_step():
            with kv_connector_layer_hooks(self._cache_names):
                heads = self._attend(positions, hidden, RowCache.in_this_step)
        else:  # `_profile` measures that part
            heads = hidden.new_zeros((len(hidden), self._shape.num_heads, self._shape.head_size))
        return self.wo_b(self.wo_a(heads))

    def _attend(
        self, positions: Tensor, hidden: Tensor, open_cache: Callable[[RowCache], Rows]
    ) -> Tensor:
        angles, opposites = self.rotary.there_and_back(positions)
        tokens = Tokens(hidden, self.q_norm(self.wq_a(hidden)), positions, angles, open_cache)
        query = self.wq_b(tokens.query_latent).unflatten(1, (self._shape.num_heads, -1))
        query = self.rotary(self._norm_heads(query), angles)
        window: Rows[WindowStep] = open_cache(self.window)
        window.write(self.rotary(self.kv_norm(self.wkv(hidden))[:, None], angles)[:, 0])
        parts = [window.step.attention(self._shape)(query, window.blocks)]
        if self._ratio:
            parts.append(self._over_compressed(query, tokens).without(positions < self._ratio - 1))
        # The values are the rotated keys, so the result is rotated back.
        return self.rotary(merge(parts, self.attn_sink), opposites)

    def _over_compressed(self, query: Tensor, tokens: Tokens) -> Partial:
        step, blocks = self.compressor(tokens)
        if self._ratio == SPARSE_RATIO:
            return attend_to_seen(step.seen(self.indexer(tokens)), query, blocks)
        return step.attention(self._shape, self._decode)(query, blocks)

    def _profile(self, batch: Batch) -> None:
        device, size = current_device(), (batch.num_tokens, self._hidden_size)
        hidden = torch.zeros(size, dtype=self._shape.dtype, device=device.torch_device)
        positions = device.upload(batch.positions(), torch.int64)
        self._attend(positions, hidden, partial(RowCache.made_up, batch=batch))
