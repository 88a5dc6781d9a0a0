"""Finds the tokens for which a forward pass overflowed float16, on the device and with no wait.

On most chips an overflow gives inf, which later layers pass on as NaN. The 310P saturates at 65504
instead, and the next norm turns that into plausible numbers. So the tensors that may overflow are
given to an `OverflowCheck`, which looks for values that are not below 65504 in magnitude.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

FLOAT16_MAX = torch.finfo(torch.float16).max
# Small tensors are kept and reduced together, so that a decode layer needs no launch for them.
_MAX_PENDING_BYTES = 16 * 2**20


class OverflowCheck:
    """Collects the largest magnitude of each token over the tensors of one forward pass."""

    def __init__(self, row_max_abs: Callable[[Tensor], Tensor], defer: bool) -> None:
        """Start with nothing collected.

        With `defer`, tensors may be kept and measured later. That is wrong for a model that
        changes one of them in place.
        """
        self._row_max_abs, self._defer = row_max_abs, defer
        self._pending: dict[int, Tensor] = {}  # by id
        self._pending_bytes = 0
        # By the number of rows, as a vision encoder has rows for patches and for tokens.
        self._max_abs: dict[int, Tensor] = {}

    def add(self, tensor: Tensor, *, defer: bool = True) -> None:
        """Check a tensor that has a row for each token, along all but its last dimension."""
        if (defer and id(tensor) in self._pending) or tensor.dtype != torch.float16:
            return
        if not (nbytes := tensor.nbytes):
            return
        if not (defer and self._defer) or nbytes > _MAX_PENDING_BYTES // 4:
            self._reduce([tensor])
            return
        self._pending[id(tensor)] = tensor
        self._pending_bytes += nbytes
        if self._pending_bytes > _MAX_PENDING_BYTES:
            self._flush()

    def add_permuted(self, rows: Tensor, places: Tensor) -> None:
        """Check rows that are in another order. `places` [tokens, k] gives each token's rows."""
        if rows.dtype == torch.float16:
            self.add(self._row_max_abs(rows).index_select(0, places.flatten()).view(places.shape))

    def for_other_rows(self) -> "OverflowCheck":
        """Return a new check, for tensors whose rows are not this forward pass's tokens."""
        return OverflowCheck(self._row_max_abs, defer=False)

    def overflowed(
        self, num_tokens: int, device: torch.device, share: range | None = None
    ) -> Tensor:
        """Return [num_tokens, 1], true for each token that overflowed.

        With several rows for each token, such as its four patches, those lie together. Rows that
        cannot be told apart by token count for all. Under sequence parallelism some tensors have
        only this worker's `share` of the tokens, which may end in padding.
        """
        self._flush()
        sound = None
        for num_rows, max_abs in self._max_abs.items():
            below = max_abs < FLOAT16_MAX  # false for NaN too
            if share and num_rows == len(share) < num_tokens:
                own, below = below, below.new_ones(max(num_tokens, share.stop), 1)
                below[share.start : share.stop] = own
                below = below[:num_tokens]
            elif num_rows != num_tokens:
                groups = 1 if num_rows % num_tokens else num_tokens
                below = below.view(groups, -1).all(1, keepdim=True).expand(num_tokens, 1)
            sound = below if sound is None else sound & below
        return (
            torch.zeros(num_tokens, 1, dtype=torch.bool, device=device) if sound is None else ~sound
        )

    def _flush(self) -> None:
        self._reduce(self._pending.values())
        self._pending, self._pending_bytes = {}, 0

    def _reduce(self, tensors: Iterable[Tensor]) -> None:
        by_rows: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
            by_rows.setdefault(rows.shape[0], []).append(rows)
        for num_rows, parts in by_rows.items():
            max_abs = self._row_max_abs(torch.cat(parts, 1) if len(parts) > 1 else parts[0])
            earlier = self._max_abs.get(num_rows)
            self._max_abs[num_rows] = max_abs if earlier is None else earlier.maximum(max_abs)


_CURRENT: ContextVar[OverflowCheck | None] = ContextVar("overflow_check", default=None)


def current_check() -> OverflowCheck | None:
    """Return the check of the forward pass that is running, if it has one."""
    return _CURRENT.get()


@contextmanager
def checking(check: OverflowCheck | None) -> Iterator[None]:
    """Make `check` the current one."""
    token = _CURRENT.set(check)
    try:
        yield
    finally:
        _CURRENT.reset(token)
