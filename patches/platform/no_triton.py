import os
import subprocess
import sys

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _probe() -> Evidence:
    # A new process, as the flag is worked out once, at import.
    code = (
        "from ascend_overlay.patching.early import prepare; prepare(); "
        "from vllm.triton_utils import HAS_TRITON; print(HAS_TRITON)"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    found = output.split()[-1]
    return Evidence(found == "True", f"HAS_TRITON is {found} with CUDA_VISIBLE_DEVICES empty")


PATCH = Patch(
    id="no-triton",
    family=Family.PLATFORM,
    kind=Kind.REPLACE,
    targets={"vllm.triton_utils.importing:HAS_TRITON": lambda detected: False},
    versions=">=0.34.0",
    reason=(
        "With CUDA_VISIBLE_DEVICES empty, or a GPU in the host, vLLM believes that Triton works, "
        "and top-k and top-p sampling kill the engine. Neither the 310P nor the host has Triton."
    ),
    remove_when="vLLM asks the platform whether it has Triton.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM allows this case on purpose, for Ray."),
    probe=_probe,
)
