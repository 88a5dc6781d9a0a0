"""Drafts what followed a request's last few tokens when they came before, in its own text."""

import numpy as np

from ascend_overlay.runner.spec_decode.lookup import LookupDrafter, own_matches


class NgramDrafter(LookupDrafter):
    """Takes the longest match and then the latest, as vLLM's does."""

    def continuation(self, text: np.ndarray) -> np.ndarray:
        length, places = own_matches(text, self.config.prompt_lookup_max)
        return text[places[-1] :] if length >= self.config.prompt_lookup_min else text[:0]


DRAFTER = NgramDrafter
