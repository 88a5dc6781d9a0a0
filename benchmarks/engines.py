"""Offline engines on tiny models, for the benchmarks that look inside a worker."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from tests.support import offline
from tests.support.models import tiny_config
from tests.support.processes import LOOPBACK_ONLY, child, overlay_on

Call = Callable[..., Any]


def device_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="auto", help="as ASCEND_OVERLAY_DEVICE")
    return parser


@contextmanager
def driver(device: str) -> Iterator[Call]:
    os.environ.update(LOOPBACK_ONLY)
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    with child(overlay_on(device, **quiet)) as call:
        yield call


@contextmanager
def tiny_engine(call: Call, name: str, changes: dict[str, Any], **options: Any) -> Iterator[Call]:
    disable_progress_bar()
    options = {"kv_cache_memory_bytes": 2**28, "use_tqdm_on_load": False} | options
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(tiny_config(name, **changes)).save_pretrained(folder)
        with offline.engine(call, folder, **options):
            yield call
