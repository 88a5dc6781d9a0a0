"""Adds the forms of the A2's attention operators that a graph can update.

They take their outputs and their workspace from the caller. A card's workspace sizes are not
documented. These grow as a card's would, so that one that is reused wrongly is rejected.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.kernel_registry import out_overload
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require

Results = tuple[torch.Tensor, torch.Tensor]


def allocate(query: torch.Tensor, pieces: int = 1) -> torch.Tensor:
    """Return the workspace for so many partial results."""
    return memory.adopt(torch.empty(_size(query, pieces), dtype=torch.uint8, device=memory.CPU))


def check(workspace: torch.Tensor | None, query: torch.Tensor, pieces: int = 1) -> None:
    """Reject a workspace that is too small."""
    if workspace is not None:
        arguments.require_on_device("workspace", workspace)
        require(workspace.nbytes >= _size(query, pieces), "`workspace` is too small")


def add_out_overload(operator: Callable[..., Results]) -> None:
    """Declare `operator.out`, for an operator that returns attention and its log-sum-exp."""

    def overload(
        *args: Any,
        out: Sequence[torch.Tensor],
        workspace: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Results:
        check(workspace, args[0] if args else kwargs["query"])
        result, sums = operator(*args, **kwargs)
        for source, target in zip((result, sums), out, strict=True):
            if source.numel():
                alias = arguments.output("out", target, source.shape, source.dtype)
                alias.copy_(memory.host_alias(source))
        return out[0], out[1]

    own = inspect.signature(overload).parameters
    parameters = [*inspect.signature(operator).parameters.values(), own["out"], own["workspace"]]
    vars(overload)["__signature__"] = inspect.Signature(parameters)
    out_overload(operator)(overload)


def _size(query: torch.Tensor, pieces: int) -> int:
    return query.numel() * pieces
