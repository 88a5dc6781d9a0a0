from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _register(register_oot: Any) -> None:
    from ascend_overlay.runner.layers.mamba2 import DeviceMambaMixer2

    register_oot(DeviceMambaMixer2)


def _probe() -> Evidence:
    import torch
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform() as config:
        config.model_config.hf_text_config.mamba_chunk_size = 32
        layer = MambaMixer2(
            hidden_size=64,
            ssm_state_size=128,
            conv_kernel_size=4,
            intermediate_size=128,
            use_conv_bias=True,
            use_bias=False,
            num_heads=2,
            model_config=config.model_config,
            cache_config=config.cache_config,
            prefix="layers.0.mamba",
        )
        x = torch.ones(probing.TOKENS, 64)
        return probing.fails_in(
            "a Mamba 2 layer", lambda: probing.prefill(config, layer, x), *probing.TRITON_SCANS
        )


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
