"""Runs the Mamba 2 layer on the device's kernels."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from ascend_overlay.devices.kernels import ScanInputs
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops.norm import RMS_NORM
from ascend_overlay.devices.shapes import MambaShape, RowShape
from ascend_overlay.runner.attention.base import get_attn_metadata, kv_connector_layer_hooks
from ascend_overlay.runner.attention.mamba import MambaLayer, MambaMetadata


class DeviceMambaMixer2(MambaLayer, MambaMixer2):
    def shape(self) -> MambaShape:
        return MambaShape(
            dtype=self.conv1d.weight.dtype,
            key_heads=self.n_groups // self.tp_size,
            value_heads=self.num_heads // self.tp_size,
            key_size=self.ssm_state_size,
            value_size=self.head_dim,
            conv_width=self.conv_kernel_size,
            delta_rule=False,
            state_dtype=self.get_state_dtype()[1],
        )

    def convolved_heads(self) -> list[tuple[int, int]]:
        groups = self.norm.n_groups, self.ssm_state_size  # the layer's own count has replicas
        return [(self.num_heads, self.head_dim), groups, groups]

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        super().bind_kernels(layer, resolver)
        self._time_bias = self.dt_bias.data.float()
        self._rms_norm = None  # vLLM's own norm serves where it has groups, or spans workers
        if self.use_rms_norm and self.norm.n_groups == self.tp_size == 1:
            self._norm_weight = self.norm.weight.data.float()
            shape = RowShape(torch.float32, len(self._norm_weight))
            self._rms_norm = resolver.resolve(RMS_NORM, shape)

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
        projected = self.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projected = projected * mup_vector
        sizes = [self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size]
        gate, mixed, time_step = projected.split(sizes, -1)
        if (metadata := get_attn_metadata(self.prefix, MambaMetadata)) is None:
            scanned = torch.zeros_like(gate, dtype=torch.float32)
        else:
            with kv_connector_layer_hooks([self.prefix]):
                scanned = self._mix(metadata, mixed, time_step)
        if self._rms_norm is None:
            normed = self.norm.forward_native(scanned, gate)
        else:
            scanned *= functional.silu(gate)
            normed = self._rms_norm(scanned, self._norm_weight, self.norm.variance_epsilon)
        return self.out_proj(normed.to(gate.dtype))[0]

    def _mix(self, metadata: MambaMetadata, mixed: Tensor, time_step: Tensor) -> Tensor:
        x, key, query = self.split_hidden_states_B_C_fn(self.convolved(metadata, mixed))
        x = x.unflatten(1, (-1, self.head_dim))
        key, query = (part.unflatten(1, (-1, self.ssm_state_size)) for part in (key, query))
        time_step = functional.softplus(time_step + self._time_bias)
        inputs = ScanInputs(
            query=query,
            key=key,
            value=x * time_step[..., None],
            log_decay=time_step * self.A,
            beta=None,
            states=self.kv_cache[1],
        )
        return metadata.scan(self.kernels, inputs).addcmul_(x, self.D[:, None]).flatten(1)
