from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.fused_moe import DeviceExperts

    register_oot(DeviceExperts)


def _probe() -> Evidence:
    import torch
    from transformers import Qwen3MoeConfig
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    from ascend_overlay.patches import layer_probing as probing

    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    qwen = Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], **experts, **probing.SIZES)
    with probing.on_our_platform(qwen) as config:
        layer = Qwen3MoeSparseMoeBlock(config, prefix="layers.0.mlp")
        probing.load_dummy_weights(config, layer)
        x = torch.ones(probing.TOKENS, qwen.hidden_size)
        with probing.forward_context(config):
            return probing.fails_in(
                "a mixture of experts", lambda: layer(x), "model_executor/layers/fused_moe/"
            )


PATCH = Patch(
    id="expert-kernels",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:"
        "UnquantizedFusedMoEMethod.register_oot[UnquantizedFusedMoEMethod]": _register
    },
    versions=">=0.34.0",
    reason=(
        "A mixture of experts dies at its first step: vLLM routes in CUDA code, and has no expert "
        "kernel for a platform out of its tree."
    ),
    remove_when="vLLM's experts have an implementation for Ascend, and a plain one for the host.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
    relies_on=(
        # It skips vLLM's own exchange between engines, for a method with `supports_internal_mk`.
        "vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner.do_naive_dispatch_combine",
        *members(
            "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts",
            "activation",
            "apply_router_weight_on_input",
            "custom_routing_function",
            "e_score_correction_bias",
            "expert_map",
            "expert_placement_strategy",
            "global_num_experts",
            "layer_name",
            "local_num_experts",
            "moe_config",
            "num_expert_group",
            "params_dtype",
            "renormalize",
            "routed_scaling_factor",
            "scoring_func",
            "swiglu_limit",
            "top_k",
            "topk_group",
            "use_grouped_topk",
        ),
    ),
)
