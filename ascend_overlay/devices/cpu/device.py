"""Describes the host CPU: the default where there is no card, and the numeric reference."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ascend_overlay.devices.cpu import attention, layers
from ascend_overlay.devices.cpu.memory import (
    host_memory,
    keep_freed_memory,
    reset_host_peak,
    return_freed_memory,
)
from ascend_overlay.devices.interface import Device, Memory
from ascend_overlay.devices.shapes import AttentionShape, Page

# oneDNN and torch each keep a kernel for every weight shape and number of tokens that they meet.
# Their default of 1,024 lets a server grow by hundreds of MiB, and a miss costs under 1 ms.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


class Cpu(Device):
    name = "cpu"
    torch_type = "cpu"
    dispatch_key = "CPU"
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    auto_dtypes = (torch.float32,)
    collective_backend = "gloo"
    ray_resource = "CPU"
    is_host = memory_is_shared = True
    candidate_tables = (layers.CANDIDATES, attention.CANDIDATES)
    has_fused_attention = True
    max_attention_scores = 2**26
    workspace_share = 0.0
    default_cache_limit = 4 * 2**30  # the host's memory is not ours alone

    def default_block_size(self, head_size: int) -> int:
        return 16

    def check_attention(self, shape: AttentionShape) -> None:
        """Accept any shape, as plain torch does."""

    def open(self, index: int) -> None:
        self.torch_device = torch.device("cpu")
        for name, capacity in _KERNEL_CACHES.items():
            os.environ.setdefault(name, capacity)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def synchronize(self) -> None:
        """Return at once, as nothing on the host is asynchronous."""

    def enter_thread(self) -> None:
        """Do nothing, as any thread may use the host."""

    def new_stream(self) -> Callable[[], AbstractContextManager[object]]:
        return nullcontext  # nothing is queued

    def memory(self) -> Memory:
        return host_memory()

    def reset_peak_memory(self) -> None:
        reset_host_peak()

    def release_memory(self) -> None:
        return_freed_memory()

    def begin_serving(self) -> None:
        keep_freed_memory()

    def allocate_blocks(self, num_blocks: int, page: Page) -> Tensor:
        # Left untouched, so that the system commits pages only as they fill.
        size = (num_blocks, page.block_size, page.num_kv_heads * page.head_size)
        return torch.empty(size, dtype=page.dtype, device="cpu")
