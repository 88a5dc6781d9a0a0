from typing import Any

from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(operator: Any) -> None:
    from ascend_overlay.runner.layers.ir_ops import rotary, takes_rotary

    # Not declared in place, or vLLM would clone query and key in every layer. No model reads them
    # again, as vLLM's own kernels overwrite them too.
    operator.register_impl(PLUGIN_NAME, supports_args=takes_rotary)(rotary)


def _probe() -> Evidence:
    import torch
    from vllm.ir import ops

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform():
        query, key, cos_sin_cache = torch.ones(3, 2, 64)
        arguments = torch.arange(2), query, key, 64, cos_sin_cache, True
        found = probing.fewest_launches(ops.rotary_embedding, *arguments)
    return probing.takes_several_launches("rotary embedding", found)


PATCH = Patch(
    id="rotary-kernel",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={f"vllm.ir.ops.rotary_embedding:rotary_embedding[{PLUGIN_NAME}]": _register},
    versions=">=0.35.0",
    reason="vLLM's own models rotate query and key in a chain of launches, not torch_npu's one.",
    remove_when="vLLM's rotary operator has an implementation for Ascend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own kernels."),
    probe=_probe,
    relies_on=("vllm.forward_context:ForwardContext.additional_kwargs",),
    indispensable=False,
)
