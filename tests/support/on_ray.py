"""Serves on a Ray cluster that was started without the overlay's variables.

Run it isolated, with a device, a model, a file for the answers, and flags for `vllm serve`.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.models import random_prompts
from tests.support.processes import BIN, overlay_on
from tests.support.server import serve

if __name__ == "__main__":
    device, model, answers, *flags = sys.argv[1:]
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes Ray use loopback
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ["RAY_DEDUP_LOGS"] = "0"  # or lines that differ only in a card's number are merged
    os.environ.update(RAY_worker_niceness="0")  # or the other test process starves its workers
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        os.environ["RAY_TMPDIR"] = folder
        cluster = "--head", "--num-cpus=2", "--object-store-memory=100000000"
        quiet = "--include-dashboard=false", "--disable-usage-stats"
        subprocess.run(
            [BIN / "ray", "start", *cluster, *quiet, '--resources={"NPU": 2}'], check=True
        )
        # Ray hands out the cards, so the driver's own choice must not reach the workers.
        cards = {} if any("-dp" in flag for flag in flags) else {"ASCEND_RT_VISIBLE_DEVICES": "2,3"}
        with serve(
            model, *flags, env=overlay_on(device, **cards), folder=Path(answers).parent
        ) as server:
            found = [server.answer(prompt, 6) for prompt in random_prompts([5, 140], seed=0)]
            Path(answers).write_text(json.dumps(found))
