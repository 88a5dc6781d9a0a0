from types import SimpleNamespace
from typing import Any

from ascend_overlay.patches.vllm_classes import MODEL_RUNNER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _redirect(runner: Any) -> None:
    from ascend_overlay.devices.selection import current_device

    if not runner.model_state.supports_mm_inputs:
        return
    encoder = runner.model_state.encoder_runner
    encoder.inputs_embeds = encoder.inputs_embeds.to(current_device().torch_device)
    execute, on_host = encoder.execute_mm_encoder, set[str]()

    def execute_mm_encoder(items: list[tuple[str, Any]]) -> Any:
        # The model says which inputs stay, but vLLM passes that on only to a card of its own.
        on_host.update(name for _, item in items for name in item if item[name].field.keep_on_cpu)
        return execute(items)

    encoder.execute_mm_encoder = execute_mm_encoder
    # Looked up at each call, as the overlay's runner wraps its model after this.
    encoder.model = SimpleNamespace(
        embed_multimodal=lambda **inputs: runner.model.embed_multimodal(inputs, on_host),
        embed_input_ids=lambda *args, **kwargs: runner.model.embed_input_ids(*args, **kwargs),
    )


def _probe() -> Evidence:
    from unittest import mock

    import torch
    from vllm.v1.worker.cpu.encoder_cache import EncoderCache

    from ascend_overlay.patches import layer_probing as probing

    with probing.on_our_platform(probing.qwen3(), model_impl="vllm") as config:
        runner = probing.loaded_runner(config, encoder_cache=EncoderCache())
        embeds = torch.ones(1, config.model_config.get_hidden_size())
        runner.model.embed_input_ids = lambda *args, **kwargs: embeds  # it takes no images
        runner.model = wrapper = mock.Mock(wraps=runner.model)
        is_image = torch.tensor([False])
        runner.model_state.encoder_runner.get_inputs_embeds(torch.tensor([1]), [], is_image)
    count = wrapper.embed_input_ids.call_count
    return Evidence(not count, f"the encoder runner's calls of the model runner's model: {count}")


PATCH = Patch(
    id="encoder-inputs",
    family=Family.RUNNER_310P,
    kind=Kind.INSTANCE,
    targets={f"{MODEL_RUNNER}.load_model[encoder]": _redirect},
    versions=">=0.34.0",
    reason=(
        "A multimodal model fails on a card: vLLM's encoder runner calls the bare model with the "
        "host's tensors, and keeps the embeddings on the host. The patch has it call the model "
        "runner's wrapper, and moves its buffer to the device."
    ),
    remove_when="vLLM's encoder runner calls the model runner's model, on that model's device.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "That runner expects its model on the host."),
    probe=_probe,
    relies_on=(
        *members(MODEL_RUNNER, "model", "model_state"),
        "vllm.multimodal.inputs:BaseMultiModalField.keep_on_cpu",
        "vllm.multimodal.inputs:MultiModalFieldElem.field",
        *members(
            "vllm.v1.worker.cpu.model_states.interface:ModelState",
            "encoder_runner",
            "supports_mm_inputs",
        ),
        *members(
            "vllm.v1.worker.cpu.encoder_runner:EncoderRunner",
            "execute_mm_encoder",
            "get_inputs_embeds",
            "inputs_embeds",
            "model",
        ),
    ),
)
