"""Runs Qwen's gated delta layer on the device's kernels."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from ascend_overlay.devices.kernels import ScanInputs
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops.norm import RMS_NORM
from ascend_overlay.devices.shapes import MambaShape, RowShape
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
            max_beta=getattr(self, "beta_scale", 1.0),
        )

    def convolved_heads(self) -> list[tuple[int, int]]:
        keys = self.num_k_heads, self.head_k_dim
        return [keys, keys, (self.num_v_heads, self.head_v_dim)]

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        """Also work out, once, all that depends on the weights alone."""
        super().bind_kernels(layer, resolver)
        self._key_norm = resolver.resolve(RMS_NORM, RowShape(torch.float32, self.head_k_dim))
        self._value_norm = resolver.resolve(RMS_NORM, RowShape(torch.float32, self.head_v_dim))
        self._norm_weight = self.norm.weight.data.float()
        self._unit_length = self._norm_weight.new_full((self.head_k_dim,), self.head_k_dim**-0.5)
        self._decay_rate = -self.A_log.data.float().exp()
        self._decay_bias = self.dt_bias.data.float()
        if self.gqa_interleaved_layout:
            self._piece, order = _flat_order(self.kernels.shape)
            self._order = resolver.device.upload(order, torch.int32)

    def forward(self, hidden_states: Tensor) -> Tensor:
        mixed, gate, strength, decay = self._project(hidden_states)
        if (metadata := get_attn_metadata(self.prefix, MambaMetadata)) is None:
            return self._gate_and_project(torch.zeros_like(gate), gate)
        with kv_connector_layer_hooks([self.prefix]):
            scanned = self._mix(metadata, mixed, strength, decay)
        return self._gate_and_project(scanned, gate)

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the convolution's inputs, the gate, and what beta and the decay are made from."""
        wide = self.in_proj_qkvz(hidden_states)[0]
        narrow = self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:
            wide = wide.unflatten(1, (-1, self._piece)).index_select(1, self._order).flatten(1)
            strength, decay = narrow.unflatten(1, (self.kernels.shape.key_heads, 2, -1)).unbind(2)
        else:
            strength, decay = self.split_ba(narrow)
        mixed, gate = wide.tensor_split([self.conv_dim // self.tp_size], -1)
        return mixed, gate.unflatten(1, (-1, self.head_v_dim)), strength, decay

    def _mix(
        self, metadata: MambaMetadata, mixed: Tensor, strength: Tensor, decay: Tensor
    ) -> Tensor:
        size, max_beta = self.head_k_dim, self.kernels.shape.max_beta
        key_width = self.key_dim // self.tp_size
        directions, value = self.convolved(metadata, mixed).tensor_split([2 * key_width], -1)
        # x / sqrt(sum of squares + epsilon), which is an RMS norm with another weight and epsilon.
        directions = directions.unflatten(1, (-1, size))
        query, key = self._key_norm(directions, self._unit_length, _NORM_EPSILON / size).chunk(2, 1)
        beta = strength.sigmoid().flatten(1)
        time_step = functional.softplus(decay + self._decay_bias.view(decay.shape[1:])).flatten(1)
        inputs = ScanInputs(
            query=query,
            key=key,
            value=value.unflatten(1, (-1, self.head_v_dim)),
            log_decay=time_step.mul_(self._decay_rate),
            beta=beta if max_beta == 1 else beta * max_beta,
            states=self.kv_cache[1],
        )
        return metadata.scan(self.kernels, inputs)

    def _gate_and_project(self, scanned: Tensor, gate: Tensor) -> Tensor:
        # The queries were not divided by sqrt(key size). To this norm that is a larger epsilon.
        epsilon = self.norm.eps * self.head_k_dim
        normed = self._value_norm(scanned.float(), self._norm_weight, epsilon)
        gate = gate.sigmoid() if self.norm.activation == "sigmoid" else functional.silu(gate)
        return self.out_proj(gate.mul_(normed).flatten(1))[0]


def _flat_order(shape: MambaShape) -> tuple[int, np.ndarray]:
    """Return a number of columns, and the order of such pieces that gives Qwen3.5's layout.

    Qwen3-Next has q k v z for each key head in turn, and Qwen3.5 all of q, of k, of v and of z.
    With two key heads, of one value head each, the order is 0 4 1 5 2 6 3 7.
    """
    values = shape.value_heads // shape.key_heads * shape.value_size
    piece = math.gcd(shape.key_size, values)
    ends = np.cumsum([shape.key_size, shape.key_size, values, values]) // piece
    by_head = np.arange(shape.key_heads * ends[-1]).reshape(shape.key_heads, -1)
    return piece, np.concatenate(np.split(by_head, ends[:-1], axis=1), axis=None)
