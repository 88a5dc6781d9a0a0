"""Drops or corrects the lines of vLLM's and torch's logs that are untrue under the overlay.

Only those that no setting can make true are here. `runner/config/defaults.py` has the settings.
"""

import logging

# By logger: how a line's format starts, and what to say in its place, if anything.
_CORRECTIONS: dict[str, dict[str, str | None]] = {
    "vllm.config.vllm": {
        "Inductor compilation was disabled by user settings": None,  # the platform did that
        "Enforce eager set": "Graphs are off, by --enforce-eager or cudagraph_mode NONE.",
    },
    # Each device lays its cache out for its own kernels, whatever vLLM has chosen.
    "vllm.v1.attention.backends.utils": {"Using %s KV cache layout": None},
    # vLLM looks for the GPUs' nodes. Our worker binds itself, and says so.
    "vllm.utils.numa_utils": {"Automatic NUMA binding unavailable": None},
    "torch.utils.cpp_extension": {"No CUDA runtime is found": None},
}


def install() -> None:
    """Filter the loggers, which need not have been imported yet."""
    for name in _CORRECTIONS:
        logging.getLogger(name).addFilter(_correct)


def _correct(record: logging.LogRecord) -> bool:
    for start, correction in _CORRECTIONS[record.name].items():
        if str(record.msg).startswith(start):
            if correction is None:
                return False
            record.msg, record.args = correction, ()
    return True
