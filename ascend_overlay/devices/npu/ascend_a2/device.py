"""Describes the Ascend A2 (910B) and A3, which take the same calls."""

import torch
from torch import Tensor

from ascend_overlay.devices.exchange import DispatchOffer, ExchangeShape
from ascend_overlay.devices.interface import GraphCapturer
from ascend_overlay.devices.npu import layers, quantized
from ascend_overlay.devices.npu.ascend_a2 import (
    attention,
    deepseek_v4,
    exchange,
    gdn,
    matmul,
    mla,
    mla_prefill,
    mla_preprocess,
    moe,
    sampling,
)
from ascend_overlay.devices.npu.ascend_a2 import layers as own_layers
from ascend_overlay.devices.npu.ascend_a2.graph_tasks import Capturer
from ascend_overlay.devices.npu.base import TILE, Npu
from ascend_overlay.devices.shapes import Page

_BLOCK_SIZE = 128  # which Huawei recommends, and vllm-ascend runs on cards
_MAX_BLOCK_SIZE = 512  # of the fused operator with one token a request; its other forms take more


class AscendA2(Npu):
    name = "Ascend A2/A3"
    chip = "a2"
    dtypes = auto_dtypes = (torch.bfloat16, torch.float16)
    replays_graphs = True
    workspace_share = 0.05  # vllm-ascend has no reserve here, and its users often leave this much
    max_attention_scores = 2**21
    max_head_size = 512
    candidate_tables = (
        layers.CANDIDATES,
        own_layers.CANDIDATES,
        quantized.CANDIDATES,
        matmul.CANDIDATES,
        moe.CANDIDATES,
        attention.CANDIDATES,
        mla.CANDIDATES,
        mla_prefill.CANDIDATES,
        mla_preprocess.CANDIDATES,
        deepseek_v4.CANDIDATES,
        gdn.CANDIDATES,
        sampling.CANDIDATES,
    )

    def default_block_size(self, head_size: int) -> int:
        return _BLOCK_SIZE

    def block_sizes(self, head_size: int) -> range:
        return range(TILE, _MAX_BLOCK_SIZE + 1, TILE)

    def allocate_blocks(self, num_blocks: int, page: Page) -> Tensor:
        size = (num_blocks, page.block_size, page.num_kv_heads, page.head_size)
        return torch.zeros(size, dtype=page.dtype, device=self.torch_device)

    def graph_capturer(self) -> GraphCapturer:
        return Capturer()

    def dispatch_offer(self, shape: ExchangeShape, num_workers: int) -> DispatchOffer | None:
        return exchange.dispatch_offer(shape, num_workers)
