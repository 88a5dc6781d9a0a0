"""Configures torch_npu's allocator, which reads its variable once, at its first use."""

import os

# torch_npu refuses to start if the first two are both set. torch also reads the third.
_OWN, _GENERAL, _CUDA = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
# The option itself, and those beside which torch_npu refuses it.
_DECIDING = ("expandable_segments", "max_split_size_mb", "garbage_collection_threshold")


def prefer_expandable_segments() -> None:
    """Switch expandable segments on, unless the user's options decide that.

    Steps of changing sizes then reuse one range of memory, where each would leave its own blocks.
    """
    given = ",".join(os.environ.get(name, "") for name in (_OWN, _GENERAL, _CUDA))
    if not any(option in given for option in _DECIDING):
        name = _GENERAL if _GENERAL in os.environ else _OWN
        others = os.environ.get(name, "").strip(", ")
        os.environ[name] = f"{others},expandable_segments:True".lstrip(",")
