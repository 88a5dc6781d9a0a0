"""Digests of a request's prefixes. vLLM's own vary with its release and its flags."""

import hashlib
import json
from typing import Any

import numpy as np


class PrefixHashes:
    """For each multiple of `unit` tokens, as far as is asked. The unit changes no digest."""

    def __init__(self, request: Any, unit: int, with_pictures: bool = True) -> None:
        self._request, self._unit = request, unit
        self._pictures = request.mm_features if with_pictures else ()
        self._tokens = hashlib.sha256()
        self._known: list[str] = []

    def __getitem__(self, length: int) -> str:
        request, unit = self._request, self._unit
        for start in range(len(self._known) * unit, length, unit):
            self._tokens.update(np.array(request.all_token_ids[start : start + unit], "<u4").data)
            pictures = [
                [item.identifier, item.mm_position.offset, item.mm_position.length]
                for item in self._pictures
                if item.mm_position.offset < start + unit
            ]
            lora = request.lora_request and [
                request.lora_request.lora_name,
                request.lora_request.lora_path,
            ]
            whole = json.dumps(
                [self._tokens.hexdigest(), request.cache_salt or None, lora, pictures]
            )
            self._known.append(hashlib.sha256(whole.encode()).hexdigest())
        return self._known[length // unit - 1]
