"""Runs routed experts on the device's kernels. vLLM runs the gate and the shared experts itself."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from ascend_overlay.devices.exchange import LocalExperts, Routed
from ascend_overlay.devices.native.moe import Groups, Routing, route_by_table
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.moe import BIASED_EXPERTS, EXPERTS
from ascend_overlay.devices.ops.moe_router import ROUTER, RouterShape
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import GPT_OSS_SWIGLU, Activation, MoEShape
from ascend_overlay.runner.distributed.token_exchange import token_exchange
from ascend_overlay.weights.description import Description
from ascend_overlay.weights.moe import ExpertWeights
from ascend_overlay.weights.names import normalize
from ascend_overlay.weights.quant_weight import PreparedWeight, ReadsOwnTensors, Shard
from ascend_overlay.weights.tensor_files import TensorFiles

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts


class DeviceExperts(UnquantizedFusedMoEMethod, KernelUser):
    """Routes one layer's tokens, and runs its unquantized experts."""

    @property
    def is_monolithic(self) -> bool:
        """Always true, so that routing is ours too: vLLM's is compiled for CUDA."""
        return True

    @property
    def supports_internal_mk(self) -> bool:
        """Always true, so that vLLM leaves it to us to exchange tokens between engines."""
        return True

    def process_weights_after_loading(self, layer: "RoutedExperts") -> None:
        self._config = get_current_vllm_config()
        self._routing = Routing(
            top_k=layer.top_k,
            sigmoid=layer.scoring_func == "sigmoid",
            renormalize=layer.renormalize,
            scale=layer.routed_scaling_factor,
            groups=layer.num_expert_group if layer.use_grouped_topk else 1,
            kept_groups=layer.topk_group if layer.use_grouped_topk else 1,
            sqrt_softplus=layer.scoring_func == "sqrtsoftplus",
        )
        self._local_ids = None
        if layer.expert_map is not None:
            ids = torch.where(layer.expert_map < 0, layer.local_num_experts, layer.expert_map)
            self._local_ids = ids.to(current_device().torch_device, torch.int32)

    def bind_kernels(self, layer: "RoutedExperts", resolver: Resolver) -> None:
        dtype, has_bias = layer.params_dtype, layer.e_score_correction_bias is not None
        if not layer.custom_routing_function and layer.hash_indices_table is None:
            router = RouterShape(dtype, layer.global_num_experts, self._routing, has_bias)
            self.route = resolver.resolve(ROUTER, router)
        shape = MoEShape(
            dtype=dtype,
            hidden_size=self.moe.hidden_dim,
            num_experts=layer.local_num_experts,
            top_k=layer.top_k,
            intermediate_size=self.moe.intermediate_size_per_partition,
            use_ep=layer.expert_map is not None,
            activation=_activation_of(layer),
            has_bias=self.moe.has_bias,
        )
        self._bind_experts(layer, shape, resolver)
        self._exchange = None
        if self.moe.dp_size > 1:
            self._exchange = token_exchange(layer, self._config, resolver)

    def _bind_experts(self, layer: "RoutedExperts", shape: MoEShape, resolver: Resolver) -> None:
        self.kernel = resolver.resolve(BIASED_EXPERTS if shape.has_bias else EXPERTS, shape)
        biases = (layer.w13_bias, layer.w2_bias) if shape.has_bias else ()
        self._biases = [self.kernel.prepack_bias(bias.data) for bias in biases]
        for name in "w13_weight", "w2_weight":
            weight = self.kernel.prepack(getattr(layer, name).data)
            setattr(layer, name, nn.Parameter(weight, requires_grad=False))

    def apply_monolithic(
        self,
        layer: "RoutedExperts",
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        if layer.custom_routing_function:  # the Transformers backend, whose model has routed
            topk_weights, topk_ids = layer.custom_routing_function(
                x, router_logits, layer.top_k, layer.renormalize
            )
            topk_weights, topk_ids = topk_weights.float(), topk_ids.int()
        elif (table := layer.hash_indices_table) is not None:
            chosen = table.index_select(0, input_ids).int()
            topk_weights, topk_ids = route_by_table(router_logits, self._routing, chosen)
        else:
            topk_weights, topk_ids = self.route(router_logits, layer.e_score_correction_bias)
        if self._exchange:
            topk_ids = self._exchange.valid_ids(topk_weights, topk_ids)
        # A graph's padding takes the first token's experts, and so reads no weights of its own.
        # An eager step has none, and vLLM's mask for it is on the host.
        is_padding = get_forward_context().is_padding
        if is_padding is not None and not is_padding.is_cpu and len(is_padding) == len(x) > 1:
            topk_ids = torch.where(is_padding[:, None], topk_ids[:1], topk_ids)
        tokens = Routed(x, topk_weights, topk_ids)
        if self._exchange is None:
            return self._apply_local(layer, tokens)
        local = LocalExperts(partial(self._apply_local, layer), partial(self._run_experts, layer))
        return self._exchange(local, tokens)

    def _apply_local(self, layer: "RoutedExperts", tokens: Routed) -> Tensor:
        x, topk_weights, topk_ids = tokens
        if self._local_ids is not None:
            topk_ids = self._local_ids[topk_ids]
        return self._apply_experts(layer, x, topk_weights, topk_ids)

    def _apply_experts(
        self, layer: "RoutedExperts", x: Tensor, topk_weights: Tensor, topk_ids: Tensor
    ) -> Tensor:
        weights = layer.w13_weight, layer.w2_weight
        return self.kernel.apply(x, *weights, topk_weights, topk_ids, *self._biases)

    def _run_experts(self, layer: "RoutedExperts", rows: Tensor, groups: Groups) -> Tensor:
        return self.kernel.run(layer.w13_weight, layer.w2_weight, rows, groups, biases=self._biases)


def _activation_of(layer: "RoutedExperts") -> Activation:
    """Return what vLLM's own kernels compute for a layer's activation and its three settings."""
    name, limit = layer.activation.value, layer.swiglu_limit
    if name == "swigluoai":
        return GPT_OSS_SWIGLU
    if name == "swigluoai_uninterleave":
        alpha = 1.0 if layer.swiglu_alpha is None else layer.swiglu_alpha
        return Activation(limit=limit, alpha=alpha, beta=layer.swiglu_beta or 0.0)
    return Activation(name, limit)


class QuantizedExperts(DeviceExperts, ReadsOwnTensors):
    """Runs the experts of a quantized checkpoint. They have no parameters for vLLM to load."""

    def __init__(self, moe: "FusedMoEConfig", description: Description) -> None:
        super().__init__(moe)
        self._description = description

    def create_weights(self, *args: object, **kwargs: object) -> None:
        """Do nothing, as `load` creates the weights."""

    def load(self, layer: "RoutedExperts", files: TensorFiles) -> None:
        moe = self.moe
        name = normalize(layer.layer_name)
        all_experts = range(layer.global_num_experts)
        local_ids = all_experts if layer.expert_map is None else layer.expert_map.tolist()
        ours = sorted((n for n in all_experts if local_ids[n] >= 0), key=local_ids.__getitem__)
        size = moe.intermediate_size_per_partition
        width = Shard.of(size * moe.tp_size, size, moe.tp_rank, moe.tp_size)
        self._weights = ExpertWeights(files, self._description, name, ours, moe.hidden_dim, width)

    def matrices(self) -> list[PreparedWeight]:
        return [*self._weights.gate_up, *self._weights.down]

    def _bind_experts(self, layer: "RoutedExperts", shape: MoEShape, resolver: Resolver) -> None:
        self._weights.bind_kernels(shape, resolver)

    def _apply_experts(
        self, layer: "RoutedExperts", x: Tensor, topk_weights: Tensor, topk_ids: Tensor
    ) -> Tensor:
        return self._weights.apply(x, topk_weights, topk_ids)

    def _run_experts(self, layer: "RoutedExperts", rows: Tensor, groups: Groups) -> Tensor:
        return self._weights.run(rows, groups)
