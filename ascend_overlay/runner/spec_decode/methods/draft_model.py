"""Drafts with a smaller model of its own, which has the target's vocabulary."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ascend_overlay.devices.interface import Device
from ascend_overlay.runner.spec_decode.autoregressive import AutoregressiveDrafter

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class StandaloneDrafter(AutoregressiveDrafter):
    speculator = "StandaloneARSpeculator"

    @classmethod
    def refusals(cls, config: "VllmConfig", device: Device) -> Iterator[str]:
        yield from super().refusals(config, device)
        draft = config.speculative_config.draft_model_config
        is_mtp = hasattr(draft.hf_config, "n_predict")
        unserved = {
            "has recurrent layers, whose state only a target rolls back": draft.is_hybrid,
            "is of a family for which vLLM takes its MTP layer, and not the model": is_mtp,
            "is multimodal": draft.is_multimodal_model,
            "has a compressed cache": draft.use_mla and not is_mtp,
            "has experts, which vLLM does not divide among data-parallel engines": (
                draft.is_moe and config.parallel_config.data_parallel_size > 1
            ),
        }
        for fault in (fault for fault, applies in unserved.items() if applies):
            yield f"The draft {draft.model} {fault}. Use another draft, or another method."


DRAFTER = StandaloneDrafter
