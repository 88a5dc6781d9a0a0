"""Serves vLLM's other name for `ngram`."""

from ascend_overlay.runner.spec_decode.methods.ngram import NgramDrafter

DRAFTER = NgramDrafter
