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
        unserved = {
            "has recurrent layers, whose state only a target rolls back": draft.is_hybrid,
            "is multimodal": draft.is_multimodal_model,
            "has a compressed cache": draft.use_mla,
        }
        for fault in (fault for fault, applies in unserved.items() if applies):
            yield f"The draft {draft.model} {fault}. Use another draft, or another method."


DRAFTER = StandaloneDrafter
