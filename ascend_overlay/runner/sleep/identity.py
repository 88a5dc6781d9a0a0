"""Gives the KV connectors a new digest of the model with each reload."""

import hashlib
import json
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

from ascend_overlay.connectors.hashing import identify_model
from ascend_overlay.runner.sleep.checkpoint import Checkpoint


class Identities:
    """Computes the digests that follow a server's first, on the worker that reads the files."""

    def __init__(self, first: Checkpoint) -> None:
        self._first = _connectors()[0].model_identity
        self._stamps = {self._first: first.stamp}

    def of_files(self, files: Checkpoint) -> str:
        """Return what a server that starts on these files has, unless that was of other files.

        It covers only a sample of each tensor, which a small update may leave as it was.
        """
        sampled = identify_model(files.config)
        is_known_alike = self._stamps.setdefault(sampled, files.stamp) == files.stamp
        return sampled if is_known_alike else _digest(sampled, files.stamp)

    def of_tensors(self, digests: list[str]) -> str:
        """Return a digest of the first model, which covers its config, and of every worker's."""
        return _digest(self._first, list(dict.fromkeys(digests)))


def publish(identity: str) -> None:
    """Have the connectors tell this to their scheduler, when the KV cache wakes up."""
    for connector in _connectors():
        connector.model_identity = identity


def _connectors() -> list[Any]:
    connector = get_kv_transfer_group()
    return list(getattr(connector, "sub_connectors", [connector]))


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
