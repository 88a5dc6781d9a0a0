"""The host CPU: the default where there is no card, and the numeric reference."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from ascend_overlay.devices.cpu import attention as host_attention
from ascend_overlay.devices.cpu.memory import host_memory, keep_freed_memory, reset_host_peak
from ascend_overlay.devices.interface import Device, Memory
from ascend_overlay.devices.kernels import Candidate, LinearKernel, Pair
from ascend_overlay.devices.native.attention import fused_softmax
from ascend_overlay.devices.native.fallback import with_native_fallback
from ascend_overlay.devices.shapes import ModelShape, Page

_TYPICAL_BATCH = 32  # a hint for oneDNN's choice of layout; any batch works with it
# oneDNN and torch each keep a kernel for every weight shape and number of tokens that they meet.
# Their default of 1,024 lets a server grow by hundreds of MiB, and a miss costs under 1 ms.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH)


def _packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.jit.is_tracing():
        return _scripted_linear()(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _scripted_linear() -> Callable[..., Tensor]:
    """The tracer cannot record that operator's empty list, but it can a call of this."""
    return torch.jit.CompilationUnit(
        "def linear(x: Tensor, weight: Tensor, bias: Optional[Tensor]):\n"
        "    scalars: List[Optional[number]] = []\n"
        "    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, 'none', scalars, '')\n"
    ).linear


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(x, [len(weight)], weight, epsilon)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    total = x + residual
    return _rms_norm(total, weight, epsilon), total


class Cpu(Device):
    name = "cpu"
    torch_type = "cpu"
    dispatch_key = "CPU"
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    auto_dtypes = (torch.float32,)
    collective_backend = "gloo"
    ray_resource = "CPU"
    is_host = memory_is_shared = True
    workspace_share = 0.0
    default_cache_limit = 4 * 2**30  # the host's memory is not ours alone

    def default_block_size(self, head_size: int) -> int:
        return 16

    def check_shape(self, shape: ModelShape) -> None:
        """Plain torch takes any size."""

    def open(self, index: int) -> None:
        self.torch_device = torch.device("cpu")
        for name, capacity in _KERNEL_CACHES.items():
            os.environ.setdefault(name, capacity)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def synchronize(self) -> None:
        """Nothing on the host is asynchronous."""

    def enter_thread(self) -> None:
        """The host is every thread's."""

    def wait_for_queued_work(self) -> None:
        """Nothing is queued."""

    def memory(self) -> Memory:
        return host_memory()

    def reset_peak_memory(self) -> None:
        reset_host_peak()

    def candidates(self, shape: ModelShape) -> Mapping[str, Sequence[Candidate]]:
        plain = with_native_fallback({}, self, shape, fused_softmax, 2**26)
        if shape.dtype != torch.float32:  # there are 16-bit kernels on some processors only
            return plain
        preferred = {
            "rms_norm": Candidate("rms_norm", _rms_norm),
            "add_rms_norm": Candidate("rms_norm", _add_rms_norm),
            "write_cache": Candidate("index_put_", host_attention.write_cache),
            "prefill": Candidate("causal_attention", host_attention.prefill),
        }
        if torch.backends.mkldnn.is_available():
            preferred["linear"] = Candidate("onednn", LinearKernel(_pack, _packed_linear))
        if shape.paged:
            decode = partial(host_attention.decode, shape, plain["decode"][-1].kernel)
            preferred["decode"] = Candidate(host_attention.DECODE, decode)
        return {
            role: [preferred[role], *others] if role in preferred else others
            for role, others in plain.items()
        }

    def begin_serving(self) -> None:
        keep_freed_memory()

    def allocate_blocks(self, num_blocks: int, page: Page) -> Tensor:
        # Left untouched, so that the system commits pages only as they fill.
        size = (num_blocks, page.block_size, page.num_kv_heads * page.head_size)
        return torch.empty(size, dtype=page.dtype, device="cpu")
