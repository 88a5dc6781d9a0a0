"""The Mamba 2 layer on the device's kernels."""

from typing import Any

from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from ascend_overlay.devices.kernels import ScanInputs
from ascend_overlay.devices.shapes import MambaShape
from ascend_overlay.runner.attention.base import get_attn_metadata
from ascend_overlay.runner.attention.connector_hooks import kv_connector_layer_hooks
from ascend_overlay.runner.attention.mamba import MambaMetadata
from ascend_overlay.runner.layers.mamba import MambaLayer


class DeviceMambaMixer2(MambaLayer, MambaMixer2):
    def kernel_shapes(self) -> dict[str, Any]:
        heads = self.n_groups // self.tp_size, self.num_heads // self.tp_size
        sizes = self.ssm_state_size, self.head_dim, self.conv_kernel_size
        return {"recurrent": MambaShape(*heads, *sizes, False, self.get_state_dtype()[1])}

    def convolved_heads(self) -> list[tuple[int, int]]:
        groups = self.norm.n_groups, self.ssm_state_size  # the layer's own count has replicas
        return [(self.num_heads, self.head_dim), groups, groups]

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        if (step := get_attn_metadata(self.prefix)) is None:
            output.zero_()
            return
        with kv_connector_layer_hooks([self.prefix]):
            output.copy_(self._mix(step, projected_states))

    def _mix(self, step: MambaMetadata, projected_states: Tensor) -> Tensor:
        sizes = [self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size]
        _, mixed, time_step = projected_states.split(sizes, -1)
        x, key, query = self.split_hidden_states_B_C_fn(self.convolved(step, mixed))
        x = x.unflatten(1, (-1, self.head_dim)).float()
        key, query = (part.unflatten(1, (-1, self.ssm_state_size)) for part in (key, query))
        time_step = functional.softplus(time_step.float() + self.dt_bias)
        value, log_decay = x * time_step[..., None], time_step * self.A
        scanned = step.scan(ScanInputs(query, key, value, log_decay, None, self.kv_cache[1]))
        return (scanned + x * self.D[:, None]).flatten(1)
