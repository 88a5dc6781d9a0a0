"""What our backends share: vLLM describes a step to a builder, and each layer gets the result."""

from typing import Any, ClassVar

import numpy as np
import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.selection import current_device


class OverlayBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(current_device().dtypes)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # the one name that vLLM's list of backends leaves to others


class MetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def batch(self, host: CommonAttentionMetadata) -> Batch:
        starts = host.query_start_loc.numpy()
        return Batch(
            query_lens=starts[1:] - starts[:-1],
            context_lens=host.seq_lens.numpy(),
            block_table=host.block_table_tensor.numpy(),
            block_size=self.kv_cache_spec.block_size,
        )

    def slots(self, host: CommonAttentionMetadata) -> np.ndarray:
        # A dummy run marks its slots -1. They go to block 0, which vLLM gives to no request.
        return np.maximum(host.slot_mapping.numpy(), 0)


def get_attn_metadata(layer_name: str) -> Any:
    """None in vLLM's profile run, before there is a cache."""
    steps = get_forward_context().attn_metadata
    return steps and steps[layer_name]
