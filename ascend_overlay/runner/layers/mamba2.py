"""Runs the Mamba 2 layer on the device's kernels."""

from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from ascend_overlay.devices.kernels import ScanInputs
from ascend_overlay.devices.shapes import MambaShape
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

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        if (metadata := get_attn_metadata(self.prefix, MambaMetadata)) is None:
            output.zero_()
            return
        with kv_connector_layer_hooks([self.prefix]):
            output.copy_(self._mix(metadata, projected_states))

    def _mix(self, metadata: MambaMetadata, projected_states: Tensor) -> Tensor:
        sizes = [self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size]
        _, mixed, time_step = projected_states.split(sizes, -1)
        x, key, query = self.split_hidden_states_B_C_fn(self.convolved(metadata, mixed))
        x = x.unflatten(1, (-1, self.head_dim)).float()
        key, query = (part.unflatten(1, (-1, self.ssm_state_size)) for part in (key, query))
        time_step = functional.softplus(time_step.float() + self.dt_bias)
        inputs = ScanInputs(
            query=query,
            key=key,
            value=x * time_step[..., None],
            log_decay=time_step * self.A,
            beta=None,
            states=self.kv_cache[1],
        )
        scanned = metadata.scan(self.kernels, inputs)
        return (scanned + x * self.D[:, None]).flatten(1)
