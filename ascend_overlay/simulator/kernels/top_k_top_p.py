"""Implements the filter of top-k and top-p."""

import torch

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@kernel("a2", misreads="logits")
def npu_top_k_top_p(
    logits: torch.Tensor, p: torch.Tensor | None = None, k: torch.Tensor | None = None
) -> torch.Tensor:
    """Return the logits, with -inf for each token that a filter drops."""
    arguments.require_on_device("logits", logits)
    require(logits.dtype in _DTYPES, f"`logits` must be one of {_DTYPES}")
    require(p is not None or k is not None, "`p` and `k` cannot both be None")
    values = arguments.read("logits", logits, ["batch", "vocabulary"], logits.dtype)
    rows, width = values.shape
    ranked, order = values.float().sort(stable=True)
    if k is not None:
        counts = arguments.read("k", k, [rows], torch.int32).long()
        require(bool(((counts >= 1) & (counts <= width)).all()), f"`k` must be from 1 to {width}")
        ranked.masked_fill_(ranked < ranked.gather(1, width - counts[:, None]), -torch.inf)
    if p is not None:
        shares = arguments.read("p", p, [rows], logits.dtype).float()
        require(bool(((shares >= 0) & (shares <= 1)).all()), "`p` must be from 0 to 1")
        is_dropped = ranked.softmax(-1).cumsum(-1) <= 1 - shares[:, None]
        is_dropped[:, -1] = False
        ranked.masked_fill_(is_dropped, -torch.inf)
    return memory.adopt(ranked.scatter(1, order, ranked).to(logits.dtype))
