"""Drafts with an EAGLE-3 head, which reads the states of several of the target's layers."""

from torch import Tensor

from ascend_overlay.devices.sampling.draw import bounded
from ascend_overlay.runner.spec_decode.methods.eagle import EagleDrafter
from ascend_overlay.runner.spec_decode.passes import DraftModel


class Eagle3Model(DraftModel):
    def read_target(self, states: Tensor) -> Tensor:
        return self.model.combine_hidden_states(states)

    def choose(self, hidden_states: Tensor) -> Tensor:
        """Map the best of a smaller vocabulary. vLLM would scatter all logits into the target's."""
        if (offsets := getattr(self.model, "draft_id_to_target_id", None)) is None:
            return super().choose(hidden_states)
        logits = self.model.logits_processor(self.model.lm_head, hidden_states)
        best = bounded(logits.argmax(-1), len(offsets))
        return bounded(best + offsets.index_select(0, best).int(), self.vocab_size)


class Eagle3Drafter(EagleDrafter):
    model_kind = Eagle3Model


DRAFTER = Eagle3Drafter
