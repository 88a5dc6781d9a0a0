"""One Mooncake transfer engine, with the staging memory that it moves."""

import torch

from ascend_overlay.connectors.failure import TransferError
from ascend_overlay.connectors.transport import mooncake
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.staging import Slot, Staging
from ascend_overlay.errors import OverlayError

IN_FLIGHT = 4  # slots that a worker moves at once, and as many that peers do
_DESCRIPTOR_BYTES = 2**20  # smaller ones are slower, and larger ones no faster
_MAX_DESCRIPTORS = 64  # for one slot


class Lane:
    def __init__(
        self,
        host: str,
        protocol: str,
        adapters: str,
        slot_bytes: int,
        device: torch.device | None = None,
    ) -> None:
        self._engine = engine = mooncake.load("engine").TransferEngine()
        with mooncake.speaking(protocol):
            if code := engine.initialize(host, "P2PHANDSHAKE", protocol, adapters):
                raise OverlayError(
                    f"Mooncake cannot start its {protocol} transport on {host} (error {code}). Its "
                    "log above says why; protocol tcp needs no hardware."
                )
        self.address = Address(host, engine.get_rpc_port())
        # Apart, or two servers that each wait for the other's slot could hold all their own.
        self.for_us, self.for_peers = (
            Staging(IN_FLIGHT, slot_bytes, engine.register_memory, engine.unregister_memory, device)
            for _ in range(2)
        )

    @property
    def is_spoiled(self) -> bool:
        return self.for_us.is_spoiled or self.for_peers.is_spoiled

    def read(self, peer: Address, theirs: int, slot: Slot, nbytes: int) -> None:
        with self.for_us.receiving(slot):
            self._move("read", peer, theirs, slot, nbytes)

    def write(self, peer: Address, theirs: int, slot: Slot, nbytes: int) -> None:
        self._move("write", peer, theirs, slot, nbytes)

    def _move(self, verb: str, peer: Address, theirs: int, slot: Slot, nbytes: int) -> None:
        size = max(_DESCRIPTOR_BYTES, -(-nbytes // _MAX_DESCRIPTORS))
        starts = range(0, nbytes, size)
        lengths = [min(size, nbytes - start) for start in starts]
        local, remote = ([base + start for start in starts] for base in (slot.address, theirs))
        if getattr(self._engine, f"batch_transfer_sync_{verb}")(str(peer), local, remote, lengths):
            raise TransferError(f"Mooncake could not {verb} {nbytes:,} bytes at {peer}")
