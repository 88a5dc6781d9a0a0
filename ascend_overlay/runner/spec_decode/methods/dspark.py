"""Drafts with DSpark: DFlash's pass, and then a bias on each draft from the token before it."""

import torch
from torch import Tensor

from ascend_overlay.runner.spec_decode.methods.dflash import DFlashDrafter, DFlashModel


class DSparkModel(DFlashModel):
    def choose_all(self, logits: Tensor, newest: Tensor) -> Tensor:
        if count := getattr(self.model.config, "dspark_draft_topk", None):
            logits = logits.masked_fill(logits < logits.topk(count).values[..., -1:], -torch.inf)
        tokens = [newest]
        for own in logits.unbind(1):
            bias = self.model.markov_bias(self.model.markov_embed(tokens[-1]))
            tokens.append(self.likeliest(own + bias))
        return torch.stack(tokens[1:], 1)


class DSparkDrafter(DFlashDrafter):
    speculator = "DSparkSpeculator"
    architecture = "Qwen3DSparkModel"
    model_kind = DSparkModel


DRAFTER = DSparkDrafter
