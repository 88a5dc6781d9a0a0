from typing import Any

from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register_norm(operator: Any) -> None:
    from ascend_overlay.runner.layers.ir_ops import rms_norm, takes_rms_norm

    operator.register_impl(PLUGIN_NAME, supports_args=takes_rms_norm)(rms_norm)


def _register_add_norm(operator: Any) -> None:
    from ascend_overlay.runner.layers.ir_ops import add_rms_norm, takes_add_rms_norm

    operator.register_impl(PLUGIN_NAME, supports_args=takes_add_rms_norm)(add_rms_norm)


def _probe() -> Evidence:
    import torch
    from vllm.ir import ops

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform():
        x, weight = torch.ones(2, 64, dtype=torch.float16), torch.ones(64, dtype=torch.float16)
        plain = probing.fewest_launches(ops.rms_norm, x, weight, 1e-6)
        fused = probing.fewest_launches(ops.fused_add_rms_norm, x, x.clone(), weight, 1e-6)
    return probing.takes_several_launches("an RMS norm", max(plain, fused, key=len))


# On the operators, not the RMSNorm class: vLLM swaps classes by exact name, which would miss the
# subclass that the Transformers backend uses.
PATCH = Patch(
    id="norm-kernels",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        f"vllm.ir.ops.layernorm:rms_norm[{PLUGIN_NAME}]": _register_norm,
        f"vllm.ir.ops.layernorm:fused_add_rms_norm[{PLUGIN_NAME}]": _register_add_norm,
    },
    versions=">=0.34.0",
    reason="Each RMS norm takes a chain of launches in float32 on the card, not torch_npu's one.",
    remove_when="vLLM's norm operators have an implementation for Ascend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own kernels."),
    probe=_probe,
    indispensable=False,
)
