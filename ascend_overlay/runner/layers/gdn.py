"""Runs Qwen's gated delta layer on the device's kernels."""

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from ascend_overlay.devices.kernels import ScanInputs
from ascend_overlay.devices.shapes import MambaShape
from ascend_overlay.runner.attention.base import get_attn_metadata, kv_connector_layer_hooks
from ascend_overlay.runner.attention.mamba import MambaLayer, MambaMetadata

_NORM_EPSILON = 1e-6


class DeviceGatedDeltaNet(MambaLayer, QwenGatedDeltaNetAttention):
    def shape(self) -> MambaShape:
        return MambaShape(
            dtype=self.conv1d.weight.dtype,
            key_heads=self.num_k_heads // self.tp_size,
            value_heads=self.num_v_heads // self.tp_size,
            key_size=self.head_k_dim,
            value_size=self.head_v_dim,
            conv_width=self.conv_kernel_size,
            delta_rule=True,
            state_dtype=self.get_state_dtype()[1],
        )

    def convolved_heads(self) -> list[tuple[int, int]]:
        keys = self.num_k_heads, self.head_k_dim
        return [keys, keys, (self.num_v_heads, self.head_v_dim)]

    def forward(self, hidden_states: Tensor) -> Tensor:
        mixed, gate, strength, decay = self._project(hidden_states)
        if (metadata := get_attn_metadata(self.prefix, MambaMetadata)) is None:
            return self._output_projection(torch.zeros_like(gate), gate)
        with kv_connector_layer_hooks([self.prefix]):
            scanned = self._mix(metadata, mixed, strength, decay)
        return self._output_projection(scanned, gate)

    def _mix(
        self, metadata: MambaMetadata, mixed: Tensor, strength: Tensor, decay: Tensor
    ) -> Tensor:
        key_width = self.key_dim // self.tp_size
        directions, value = self.convolved(metadata, mixed).tensor_split([2 * key_width], -1)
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
        return metadata.scan(self.kernels, inputs)

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        wide = self.in_proj_qkvz(hidden_states)[0]
        narrow = self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:  # Qwen3-Next's, by key head
            *parts, gate, strength, decay = self.fix_query_key_value_ordering(wide, narrow)
            return torch.cat([part.flatten(1) for part in parts], -1), gate, strength, decay
        mixed, gate = wide.tensor_split([self.conv_dim // self.tp_size], -1)
        return mixed, gate.unflatten(1, (-1, self.head_v_dim)), *self.split_ba(narrow)
