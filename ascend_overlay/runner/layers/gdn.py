"""Qwen's gated delta layer on the device's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from ascend_overlay.devices.kernels import ScanInputs
from ascend_overlay.devices.shapes import MambaShape
from ascend_overlay.runner.attention.base import get_attn_metadata
from ascend_overlay.runner.attention.connector_hooks import kv_connector_layer_hooks
from ascend_overlay.runner.attention.mamba import MambaMetadata
from ascend_overlay.runner.layers.mamba import MambaLayer

_NORM_EPSILON = 1e-6


class DeviceGatedDeltaNet(MambaLayer, QwenGatedDeltaNetAttention):
    def kernel_shapes(self) -> dict[str, Any]:
        heads = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        sizes = self.head_k_dim, self.head_v_dim, self.conv_kernel_size
        return {"recurrent": MambaShape(*heads, *sizes, True, self.get_state_dtype()[1])}

    def convolved_heads(self) -> list[tuple[int, int]]:
        keys = self.num_k_heads, self.head_k_dim
        return [keys, keys, (self.num_v_heads, self.head_v_dim)]

    def forward(self, hidden_states: Tensor) -> Tensor:
        mixed, gate, strength, decay = self._project(hidden_states)
        if (step := get_attn_metadata(self.prefix)) is None:
            return self._output_projection(torch.zeros_like(gate), gate)
        with kv_connector_layer_hooks([self.prefix]):
            scanned = self._mix(step, mixed, strength, decay)
        return self._output_projection(scanned, gate)

    def _mix(self, step: MambaMetadata, mixed: Tensor, strength: Tensor, decay: Tensor) -> Tensor:
        key_width = self.key_dim // self.tp_size
        directions, value = self.convolved(step, mixed).tensor_split([2 * key_width], -1)
        directions = directions.unflatten(1, (2, -1, self.head_k_dim)).float()
        directions = directions * (directions.square().sum(-1, True) + _NORM_EPSILON).rsqrt()
        inputs = ScanInputs(
            query=directions[:, 0] * self.head_k_dim**-0.5,
            key=directions[:, 1],
            value=value.unflatten(1, (-1, self.head_v_dim)),
            log_decay=-self.A_log.float().exp() * functional.softplus(decay.float() + self.dt_bias),
            beta=strength.float().sigmoid() * getattr(self, "beta_scale", 1.0),
            states=self.kv_cache[1],
        )
        return step.scan(inputs)

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        wide, narrow = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:  # Qwen3-Next's, by key head
            *parts, gate, strength, decay = self.fix_query_key_value_ordering(wide, narrow)
            return torch.cat([part.flatten(1) for part in parts], -1), gate, strength, decay
        mixed, gate = wide.tensor_split([self.conv_dim // self.tp_size], -1)
        return mixed, gate.unflatten(1, (-1, self.head_v_dim)), *self.split_ba(narrow)
