"""Tells whether an architecture was compared with transformers. `make sweep` keeps the list."""

import json
from pathlib import Path

# An architecture that agrees has an empty string. Any other says how vLLM's own code differs.
COMPARED_FILE = Path(__file__).with_name("compared.json")
# The architectures whose default config was refused, each with the reason.
REFUSED_FILE = Path(__file__).with_name("refused.json")


def refused() -> dict[str, str]:
    """Return the architectures that the sweep saw refused, each with the reason."""
    return json.loads(REFUSED_FILE.read_text())


def compared() -> dict[str, str]:
    """Return the architectures that were compared, each with the difference that was found."""
    return json.loads(COMPARED_FILE.read_text())


def caution_for(architecture: str) -> str | None:
    """Return the line to log for an architecture, unless it agrees with transformers."""
    difference = compared().get(architecture)
    if difference is None:
        return (
            f"{architecture} has not been compared with transformers on this overlay. Its layers "
            "are all supported, but check its answers before you rely on them."
        )
    return f"{architecture} differs from transformers: {difference}" if difference else None
