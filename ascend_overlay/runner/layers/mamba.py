"""What our recurrent layers share."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from ascend_overlay.runner.attention.mamba import MambaBackend, MambaMetadata


class MambaLayer:
    conv1d: Any
    tp_size: int
    kv_cache: tuple[Tensor, ...]

    def get_attn_backend(self) -> type[MambaBackend]:
        return MambaBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """We keep no state from within a step, so the scheduler ends steps on block boundaries."""

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        """The same, for a vLLM that reads it from the spec. Else hits find unwritten states."""
        spec = super().get_kv_cache_spec(vllm_config)  # type: ignore[misc]
        return replace(spec, num_prefill_checkpoint_blocks=0, prefill_checkpoint_alignment=None)

    def state_heads(self) -> list[tuple[int, list[tuple[int, int]]]]:
        """For each cache tensor its rows, and what lies in a row: (the model's heads, values)."""
        runs, (inputs, state) = self.convolved_heads(), self.kv_cache
        rows, repeats = (1, inputs.shape[2]) if is_conv_state_dim_first() else (inputs.shape[1], 1)
        return [
            (rows, [(heads, size * repeats) for heads, size in runs]),
            (1, [(state.shape[1] * self.tp_size, state.shape[2:].numel())]),
        ]

    def convolved_heads(self) -> list[tuple[int, int]]:
        """The convolution's channels, as (the model's heads, their size)."""
        raise NotImplementedError

    def convolved(self, step: MambaMetadata, x: Tensor) -> Tensor:
        kept = self.kv_cache[0].mT if is_conv_state_dim_first() else self.kv_cache[0]
        return step.convolve(x, self.conv1d.weight.flatten(1), self.conv1d.bias, kept)
