"""Moves staging slots between workers with Mooncake."""

import threading
import time

import torch

from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.transport import mooncake
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.rpc import SILENCE_SECONDS
from ascend_overlay.connectors.transport.staging import Pin, Slot, Staging
from ascend_overlay.errors import OverlayError

# Slots that a worker moves at once, each as one descriptor. Its peers may move as many more.
IN_FLIGHT = 4
_POLL_SECONDS = 0.0005
_TCP_BYTES_PER_SECOND = 4e9  # more than one connection carries, so asking sooner only takes a core
_EARLY_SECONDS = 2.0  # shorter than each of Mooncake's timeouts


class EarlyFailureError(TransferError):
    """Mooncake has failed a transfer before any timeout, so perhaps without trying it."""


class TransferChannel:
    """One Mooncake transfer engine, with the staging memory that it reads and writes."""

    def __init__(
        self,
        host: str,
        protocol: str,
        adapters: str,
        slot_bytes: int,
        device: torch.device | None = None,
        pin: Pin | None = None,
    ) -> None:
        self._engine = engine = mooncake.load("engine").TransferEngine()
        with mooncake.forced_protocol(protocol):
            if code := engine.initialize(host, "P2PHANDSHAKE", protocol, adapters):
                raise OverlayError(
                    f"Mooncake cannot start its {protocol} transport on {host} (error {code}). Its "
                    "log above says why; protocol tcp needs no hardware."
                )
        self.address = Address(host, engine.get_rpc_port())
        # Mooncake's own wait spins, on the cores that TCP needs for the bytes.
        self._polls = protocol == "tcp"
        self._naming = threading.Lock()
        self._workers_at: dict[Address, list[Address]] = {}
        # Two sets, or two servers that each wait for a slot of the other could deadlock.
        self.client_staging, self.server_staging = (
            Staging(
                IN_FLIGHT, slot_bytes, engine.register_memory, engine.unregister_memory, device, pin
            )
            for _ in range(2)
        )

    @property
    def is_unusable(self) -> bool:
        return self.client_staging.is_unusable or self.server_staging.is_unusable

    def name_of(self, peer: Address, worker: Address) -> str:
        """Return Mooncake's name for the engine at `peer`, which belongs to `worker`.

        Mooncake caches a name's ports and keys for good, and a restarted worker may get the same
        address. So each further worker there gets one more leading zero in its port.
        """
        with self._naming:
            seen = self._workers_at.setdefault(peer, [])
            if worker not in seen:
                seen.append(worker)
            return f"{str(peer).rpartition(':')[0]}:{'0' * seen.index(worker)}{peer.port}"

    def read(self, peer: str, theirs: int, slot: Slot, nbytes: int) -> None:
        with self.client_staging.receiving(slot):
            self._move("read", peer, theirs, slot, nbytes)

    def write(self, peer: str, theirs: int, slot: Slot, nbytes: int) -> None:
        self._move("write", peer, theirs, slot, nbytes)

    def _move(self, verb: str, peer: str, theirs: int, slot: Slot, nbytes: int) -> None:
        descriptor, began = (peer, [slot.address], [theirs], [nbytes]), time.monotonic()
        if self._polls:
            batch = getattr(self._engine, f"batch_transfer_async_{verb}")(*descriptor)
            has_arrived = batch and self._has_arrived(batch, nbytes)
        else:
            has_arrived = not getattr(self._engine, f"batch_transfer_sync_{verb}")(*descriptor)
        if not has_arrived:
            is_early = time.monotonic() - began < _EARLY_SECONDS
            error = EarlyFailureError if is_early else TransferError
            raise error(f"Mooncake could not {verb} {nbytes:,} bytes at {peer}")

    def _has_arrived(self, batch: int, nbytes: int) -> bool:
        began = time.monotonic()
        while not (state := self._engine.transfer_check_status(batch)):
            if (waited := time.monotonic() - began) > SILENCE_SECONDS:
                return False
            time.sleep(max(_POLL_SECONDS, nbytes / _TCP_BYTES_PER_SECOND, waited / 10))
        return bool(state == 1)
