"""Routed experts on the device's kernels. vLLM runs the gate and the shared experts itself."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from ascend_overlay.devices.kernels import Kernels
from ascend_overlay.devices.native.moe import Routing, route
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import ExpertShape
from ascend_overlay.errors import OverlayError
from ascend_overlay.weights.description import Description
from ascend_overlay.weights.moe import ExpertWeights
from ascend_overlay.weights.names import normalize
from ascend_overlay.weights.quant_weight import Shard
from ascend_overlay.weights.tensor_files import TensorFiles


class DeviceExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        """So that routing is ours too: vLLM's is compiled for CUDA."""
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        unsupported = {
            f"the activation {layer.activation.value}": layer.activation.value != "silu",
            f"the scoring {layer.scoring_func}": layer.scoring_func not in ("softmax", "sigmoid"),
            "biases": self.moe.has_bias,
            "a clamped activation": layer.swiglu_limit is not None,
            "shares applied to the input": layer.apply_router_weight_on_input,
        }
        if used := [name for name, is_used in unsupported.items() if is_used]:
            raise OverlayError(
                f"The experts of {layer.layer_name} use {', '.join(used)}, which is not supported "
                "yet. Serve another model."
            )
        experts, width = layer.local_num_experts, self.moe.intermediate_size_per_partition
        self._shape = ExpertShape(experts, layer.top_k, width, layer.expert_map is not None)
        groups = (layer.num_expert_group, layer.topk_group) if layer.use_grouped_topk else ()
        sigmoid, scale = layer.scoring_func == "sigmoid", layer.routed_scaling_factor
        self._routing = Routing(layer.top_k, sigmoid, layer.renormalize, scale, *groups)
        self._local_ids = None
        if layer.expert_map is not None:
            ids = torch.where(layer.expert_map < 0, experts, layer.expert_map)
            self._local_ids = ids.to(current_device().torch_device, torch.int32)

    def kernel_shapes(self) -> dict[str, Any]:
        return {"experts": self._shape}

    def prepack(self, layer: Any, kernels: Kernels) -> None:
        for name in "w13_weight", "w2_weight":
            weight = kernels.experts.prepare(getattr(layer, name).data)
            setattr(layer, name, nn.Parameter(weight, requires_grad=False))

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        if layer.custom_routing_function:  # the Transformers backend, whose model has routed
            topk_weights, experts = layer.custom_routing_function(
                x, router_logits, layer.top_k, layer.renormalize
            )
            topk_weights, experts = topk_weights.float(), experts.int()
        else:
            topk_weights, experts = route(
                router_logits, self._routing, layer.e_score_correction_bias
            )
        if self._local_ids is not None:
            experts = self._local_ids[experts]
        return self._apply_experts(layer, x, topk_weights, experts)

    def _apply_experts(
        self, layer: Any, x: Tensor, topk_weights: Tensor, experts: Tensor
    ) -> Tensor:
        apply = current_device().kernels.experts.apply
        return apply(x, layer.w13_weight, layer.w2_weight, topk_weights, experts)


class QuantizedExperts(DeviceExperts):
    """From a ModelSlim export. They have no parameters for vLLM to load."""

    def __init__(self, moe: Any, description: Description) -> None:
        super().__init__(moe)
        self._description = description

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """`load` does."""

    def load(self, layer: Any, files: TensorFiles) -> None:
        moe, name, everyone = self.moe, normalize(layer.layer_name), range(layer.global_num_experts)
        places = everyone if layer.expert_map is None else layer.expert_map.tolist()
        ours = sorted((n for n in everyone if places[n] >= 0), key=places.__getitem__)
        size = moe.intermediate_size_per_partition
        width = Shard.of(size * moe.tp_size, size, moe.tp_rank, moe.tp_size)
        self._matrices = ExpertWeights(files, self._description, name, ours, moe.hidden_dim, width)
        elsewhere = tuple(f"{name}.{n}." for n in everyone if places[n] < 0)
        files.discard(each for each in files.left if each.startswith(elsewhere))

    def kernel_shapes(self) -> dict[str, Any]:
        return {"schemes": self._matrices.schemes}

    def prepack(self, layer: Any, kernels: Kernels) -> None:
        self._matrices.prepack(kernels)

    def _apply_experts(
        self, layer: Any, x: Tensor, topk_weights: Tensor, experts: Tensor
    ) -> Tensor:
        return self._matrices.apply(self._shape.experts, x, topk_weights, experts)
