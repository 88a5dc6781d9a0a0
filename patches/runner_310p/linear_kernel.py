from typing import Any

from ascend_overlay.patches.vllm_classes import LINEAR, MODEL_RUNNER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _swap_methods(runner: Any) -> None:
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.runner.layers.linear import use_device_linear_methods

    use_device_linear_methods(runner.model, runner.model_config, current_device().torch_device)


def _probe() -> Evidence:
    import torch

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform(probing.qwen3(), model_impl="vllm") as config:
        layer = probing.loaded_runner(config).model.model.layers[0].mlp.down_proj
        probing.bind_kernels(layer)
        found = probing.launches(lambda: layer(torch.ones(probing.TOKENS, layer.input_size)))
    is_plain = not {"addmm", "linear", "matmul", "mm"}.isdisjoint(found)
    return Evidence(is_plain, f"a linear layer launches {', '.join(found)}")


PATCH = Patch(
    id="linear-kernel",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={f"{MODEL_RUNNER}.load_model[linear-methods]": _swap_methods},
    versions=">=0.34.0",
    reason=(
        "Unquantized weights stay in the plain layout, not in NZ on the 310P or oneDNN's on the "
        "host. The patch replaces `quant_method` on the loaded model's linear layers and LM head, "
        "and the new method replaces `weight` once its kernel is confirmed."
    ),
    remove_when="A platform can choose the method of unquantized linear layers and of the LM head.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM repacks weights for its own platforms."),
    probe=_probe,
    relies_on=(
        *members(MODEL_RUNNER, "model", "model_config"),
        f"{LINEAR}.quant_method",
        "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.quant_method",
    ),
)
