from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.activation_layer import DeviceSiluAndMul

    register_oot(DeviceSiluAndMul)


def _probe() -> Evidence:
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.layers.activation import SiluAndMul

    needed = SiluAndMul.__name__ not in op_registry_oot
    return Evidence(needed, f"layers registered out of tree: {sorted(op_registry_oot)}")


PATCH = Patch(
    id="swiglu-kernel",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        "vllm.model_executor.layers.activation:SiluAndMul.register_oot[SiluAndMul]": _register
    },
    versions=">=0.34.0",
    reason="Each MLP's activation takes two launches on strided halves, not torch_npu's one.",
    remove_when="vLLM's SiluAndMul has an implementation for Ascend.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
    indispensable=False,
)
