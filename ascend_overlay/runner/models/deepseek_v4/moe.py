"""Implements DeepSeek-V4's mixture of experts, on vLLM's layer for one."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PretrainedConfig
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.activation import GATED_ACTIVATION, GatedShape
from ascend_overlay.devices.shapes import Activation
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.models.deepseek_v4.hyper_connections import float32_parameter


class SharedExpert(nn.Module, KernelUser):
    """Runs a clamped SwiGLU. vLLM sums it over the workers, together with the routed experts."""

    def __init__(self, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        text = config.model_config.hf_text_config
        hidden, size = text.hidden_size, text.moe_intermediate_size
        options = {"bias": False, "quant_config": config.quant_config, "return_bias": False}
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden, [size, size], prefix=f"{prefix}.gate_up_proj", **options
        )
        self.down_proj = RowParallelLinear(
            size, hidden, reduce_results=False, prefix=f"{prefix}.down_proj", **options
        )
        width = self.gate_up_proj.output_size_per_partition
        self._shape = GatedShape(
            config.model_config.dtype, width, Activation(limit=text.swiglu_limit)
        )

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        self._activate = resolver.resolve(GATED_ACTIVATION, self._shape)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self._activate(self.gate_up_proj(hidden)))


class Gate(nn.Module):
    """Scores the experts in float32. A hashed layer has each token id's experts in a table."""

    def __init__(self, text: PretrainedConfig, is_hashed: bool) -> None:
        super().__init__()
        self.weight = float32_parameter(text.n_routed_experts, text.hidden_size)
        self.tid2eid = self.e_score_correction_bias = None
        if is_hashed:  # with valid ids, which dummy weights leave as they are
            ids = torch.arange(text.vocab_size * text.num_experts_per_tok, dtype=torch.int32)
            table = (ids % text.n_routed_experts).view(text.vocab_size, -1)
            self.tid2eid = nn.Parameter(table, requires_grad=False)
            set_weight_attrs(self.tid2eid, {"weight_loader": self._load_table})
        else:
            self.e_score_correction_bias = float32_parameter(text.n_routed_experts)

    def _load_table(self, parameter: nn.Parameter, table: Tensor) -> None:
        """Check the ids here, as a card would read beyond its experts."""
        if table.min() < 0 or table.max() >= len(self.weight):
            raise OverlayError(
                f"The checkpoint's tid2eid names experts from {int(table.min())} to "
                f"{int(table.max())}, and the model has {len(self.weight)}. Download it again."
            )
        default_weight_loader(parameter, table)

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden.float(), self.weight)


class MoE(nn.Module):
    def __init__(self, config: VllmConfig, prefix: str, is_hashed: bool) -> None:
        super().__init__()
        text = config.model_config.hf_text_config
        self.gate = Gate(text, is_hashed)
        self.shared_experts = SharedExpert(config, f"{prefix}.shared_experts")
        self.experts = FusedMoEFactory(
            num_experts=text.n_routed_experts,
            top_k=text.num_experts_per_tok,
            hidden_size=text.hidden_size,
            intermediate_size=text.moe_intermediate_size,
            quant_config=config.quant_config,
            prefix=f"{prefix}.experts",
            scoring_func=text.scoring_func,
            routed_scaling_factor=text.routed_scaling_factor,
            swiglu_limit=text.swiglu_limit,
            e_score_correction_bias=self.gate.e_score_correction_bias,
            hash_indices_table=self.gate.tid2eid,
            router_logits_dtype=torch.float32,
            shared_experts=self.shared_experts,
        )

    def forward(self, input_ids: Tensor, hidden: Tensor) -> Tensor:
        return self.experts(hidden, router_logits=self.gate(hidden), input_ids=input_ids)
