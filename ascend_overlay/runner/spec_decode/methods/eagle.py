"""Drafts with an EAGLE head, which reads the target's last hidden states."""

from ascend_overlay.runner.spec_decode.autoregressive import AutoregressiveDrafter


class EagleDrafter(AutoregressiveDrafter):
    speculator = "EagleSpeculator"


DRAFTER = EagleDrafter
