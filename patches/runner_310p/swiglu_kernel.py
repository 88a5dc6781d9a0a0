from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.activation import DeviceSiluAndMul

    register_oot(DeviceSiluAndMul)


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.layers.activation import SiluAndMul

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform():
        layer, x = SiluAndMul(), torch.ones(2, 64)
        found = probing.launches(lambda: layer(x))
    return probing.takes_several_launches("SiluAndMul", found)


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
