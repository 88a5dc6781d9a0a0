from typing import Any

from ascend_overlay.patches.probing import has_layer
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.mamba_layer import DeviceMambaMixer2

    register_oot(DeviceMambaMixer2)


def _probe() -> Evidence:
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    return has_layer(MambaMixer2)


PATCH = Patch(
    id="mamba-kernels",
    family=Family.RUNNER_310P,
    kind=Kind.REGISTER,
    targets={
        "vllm.model_executor.layers.mamba.mamba_mixer2:"
        "MambaMixer2.register_oot[MambaMixer2]": _register
    },
    versions=">=0.34.0",
    reason=(
        "Granite's hybrids pass profiling and die at their first request: Mamba's convolution and "
        "scan are written in Triton."
    ),
    remove_when="vLLM's Mamba 2 layer runs without Triton or a CPU build.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own layers."),
    probe=_probe,
    relies_on=("vllm.model_executor.layers.mamba.mamba_mixer2:Mixer2RMSNormGated.n_groups",),
)
