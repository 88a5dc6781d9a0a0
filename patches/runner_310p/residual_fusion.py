from typing import Any

from ascend_overlay.patches.vllm_classes import MODEL_RUNNER
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _fuse(runner: Any) -> None:
    from ascend_overlay.runner.layers.residual_fusion import fuse_residuals

    fuse_residuals(runner.model)


def _probe() -> Evidence:
    from unittest import mock

    import torch
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama
    from vllm.ir import ops
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    from ascend_overlay.patches import layer_probing as probing
    from ascend_overlay.runner.layers.linear import DeviceLinearMethod

    llama = LlamaConfig(architectures=["LlamaForCausalLM"], **probing.SIZES)
    with probing.on_our_platform(llama, model_impl="transformers") as config:
        runner = probing.loaded_runner(config)
        fused = ops.fused_add_rms_norm
        with (
            probing.forward_context(config),
            # These come before the norm, and would end the pass at the device's kernel.
            mock.patch.object(DeviceLinearMethod, "apply", UnquantizedLinearMethod.apply),
            mock.patch.object(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
            mock.patch.object(fused, "dispatch", wraps=fused.dispatch) as dispatch,
        ):
            probing.launches(lambda: runner.model(torch.tensor([1, 2]), torch.arange(2)))
    count = dispatch.call_count
    return Evidence(not count, f"residual sums that a Llama layer fuses with a norm: {count}")


PATCH = Patch(
    id="residual-fusion",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={f"{MODEL_RUNNER}.load_model[residuals]": _fuse},
    versions=">=0.34.0",
    reason=(
        "Models on the Transformers backend, which from vLLM 0.35 means Llama and Qwen2, add each "
        "residual in a launch of its own, where torch_npu's norm can do both. The patch replaces "
        "`forward` on the loaded model's norms, attention and MLPs."
    ),
    remove_when="The Transformers backend passes the residual to vLLM's fused norm.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM leaves such fusions to torch.compile."),
    probe=_probe,
    relies_on=(
        f"{MODEL_RUNNER}.model",
        "vllm.model_executor.layers.layernorm:RMSNorm.forward_native",
    ),
    indispensable=False,
)
