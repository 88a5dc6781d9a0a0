"""Loading torch-npu only when it is wanted, and then safely. Imports neither torch nor vLLM."""

from ascend_overlay.torch_npu_loading.early_patches import prepare

__all__ = ["prepare"]
