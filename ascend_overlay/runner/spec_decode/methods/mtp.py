"""Drafts with the target's own multi-token prediction layer, which runs once for each draft."""

from collections.abc import Iterator
from copy import deepcopy
from typing import TYPE_CHECKING

from ascend_overlay.devices.interface import Device
from ascend_overlay.runner.spec_decode.autoregressive import AutoregressiveDrafter

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class MtpDrafter(AutoregressiveDrafter):
    speculator = "MTPSpeculator"

    @classmethod
    def refusals(cls, config: "VllmConfig", device: Device) -> Iterator[str]:
        yield from super().refusals(config, device)
        spec, target = config.speculative_config, config.model_config
        draft, own = spec.draft_model_config, spec.hf_config_override(deepcopy(target.hf_config))
        # vLLM sets this for each family with such layers, to None if their number is not given.
        if getattr(draft.hf_config, "n_predict", 0) == 0:
            yield f"{draft.model} has no MTP layer. Use another method, such as ngram or eagle3."
        elif draft.hf_config.architectures == ["OpenPanguMTPModel"]:
            # vLLM runs it with DeepSeek's forward, which reads what only DeepSeek's layer has.
            yield "vLLM cannot run openPangu's MTP layer. Use another method, such as ngram."
        elif (draft.hf_config.architectures, draft.get_hidden_size()) != (
            own.architectures,
            target.get_hidden_size(),
        ):
            yield (
                f"vLLM drafts with the MTP layer of {draft.model}, which does not fit "
                f"{target.model}. Leave `model` out, or name another draft."
            )
        if config.quant_config and config.quant_config.is_compressed:
            yield (
                f"{draft.model} is W8A8SC, which keeps no MTP layer. Serve the W8A8S export that "
                "it was compressed from, or use another method."
            )


DRAFTER = MtpDrafter
