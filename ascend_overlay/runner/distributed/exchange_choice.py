"""Chooses the ways in which engines exchange tokens. All workers confirm each one together."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from torch import distributed

from ascend_overlay.devices.exchange import Exchange, ExchangeShape
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.native.exchange import AllGather, AllToAll
from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.devices.verification.confirm import largest_error
from ascend_overlay.devices.verification.exchange import try_exchange
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.settings import ALL_GATHER, ALL_TO_ALL, DISPATCH, EXCHANGE, read_settings

if TYPE_CHECKING:
    from vllm.distributed import GroupCoordinator

_TRIAL_TOKENS = 19
_IS_PROFILING = ContextVar("is_profiling", default=False)


@contextmanager
def gathering_only() -> Iterator[None]:
    """Let all-gather serve every step. It needs the most memory, whatever the tokens' experts."""
    token = _IS_PROFILING.set(True)
    try:
        yield
    finally:
        _IS_PROFILING.reset(token)


class Exchanges:
    """Holds the confirmed ways. All workers know a step's sizes, so all pick the same one."""

    def __init__(self, device: Device, peers: "GroupCoordinator", shape: ExchangeShape) -> None:
        self._device, self._peers, self._shape = device, peers, shape
        self.names: list[str] = []
        self._all_gather = self._confirm_all_gather()
        self._dispatch = self._all_to_all = self._all_gather
        self._max_dispatched = self._max_decoded = 0

    def for_step(self, most_tokens: int) -> Exchange:
        """Return the way for a step in which no worker has more than so many tokens."""
        if _IS_PROFILING.get():
            return self._all_gather
        if most_tokens <= self._max_dispatched:
            return self._dispatch
        return self._all_to_all if most_tokens > self._max_decoded else self._all_gather

    def add_direct_ways(self, max_decoded: int, max_tokens: int) -> None:
        """Confirm those that need each worker to hold an equal run of whole experts.

        The numbers are a worker's most tokens in a step that a graph may hold, and in any step.
        """
        asked, count = read_settings().exchanges, self._peers.world_size
        self._max_decoded = max_decoded
        # With fewer workers, one copy of a token for each moves less than one for each expert.
        if ALL_TO_ALL in asked or (not asked and count > self._shape.top_k):
            self._add_all_to_all(max_tokens)
        offer = self._device.dispatch_offer(self._shape, count)
        # The hosts may differ in their chips, or in HCCL_BUFFSIZE.
        limits = [0] * count
        is_wanted = offer and (DISPATCH in asked or (not asked and offer.is_default))
        own = min(offer.max_tokens, max_decoded) if offer and is_wanted else 0
        distributed.all_gather_object(limits, own, group=self._peers.cpu_group)
        if not (offer and (most := min(limits))):
            return
        try:
            advice = f"Set {EXCHANGE}={ALL_GATHER} to do without {offer.name}."
            exchange = run_on_all_ranks(lambda: offer.build(_own_group(self._peers)), advice)
            self._confirm(offer.name, exchange, most)
        except TrialError as error:
            self._warn(offer.name, error)
        else:
            self._dispatch, self._max_dispatched = exchange, most
            self.names.append(f"{offer.name} up to {most} tokens a worker")

    def _add_all_to_all(self, max_tokens: int) -> None:
        # All-gather holds two copies of this many rows at the largest step, and all-to-all three.
        gathered = max(max_tokens, 2 * _TRIAL_TOKENS) * self._peers.world_size * self._shape.top_k
        exchange = AllToAll(
            self._device, self._peers, self._shape.num_experts, gathered * 2 // 3, self._all_gather
        )
        try:
            self._confirm(ALL_TO_ALL, exchange, _TRIAL_TOKENS)
        except TrialError as error:
            self._warn(ALL_TO_ALL, error)
        else:
            self._all_to_all = exchange
            self.names.append(f"{ALL_TO_ALL} above {self._max_decoded} tokens a worker")

    def _confirm_all_gather(self) -> Exchange:
        faults = []
        for scatters in (True, False) if self._device.has_all_collectives else (False,):
            name = f"{ALL_GATHER} and {'reduce-scatter' if scatters else 'all-reduce'}"
            exchange = AllGather(self._device, self._peers, scatters=scatters)
            try:
                self._confirm(name, exchange, _TRIAL_TOKENS)
            except TrialError as error:
                self._warn(name, error)
                faults.append(f"{name} failed its trial ({error})")
            else:
                self.names.append(name)
                return exchange
        raise OverlayError(
            f"The engines cannot exchange tokens: {'; '.join(faults)}. Check the links between the "
            "cards, or use --tensor-parallel-size in place of --data-parallel-size."
        )

    def _confirm(self, name: str, exchange: Exchange, most_tokens: int) -> None:
        def attempt() -> None:
            outcome = try_exchange(self._device, self._peers, self._shape, exchange, most_tokens)
            error, allowed = largest_error(outcome), TOLERANCE[self._shape.dtype]
            if error > allowed:
                raise TrialError(f"it is off by {error:.2g}, where {allowed:g} is allowed")

        advice = f"The trial was of {name}. Check the links between the cards"
        if not name.startswith(ALL_GATHER):
            advice += f", or set {EXCHANGE}={ALL_GATHER}"
        run_on_all_ranks(attempt, f"{advice}.")

    @staticmethod
    def _warn(name: str, error: TrialError) -> None:
        logger.warning("Exchanging tokens without %s, which failed its trial: %s.", name, error)


@cache
def _own_group(peers: "GroupCoordinator") -> distributed.ProcessGroup:
    """Return a second group of the same workers. Other pipeline stages take no part."""
    group = distributed.new_group(
        peers.ranks, use_local_synchronization=True, group_desc="dispatch"
    )
    assert isinstance(group, distributed.ProcessGroup)  # as this worker is among them
    return group
