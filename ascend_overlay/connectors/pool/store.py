"""Wraps Mooncake Store's client, and raises TransferError for its error codes."""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from ascend_overlay.connectors.clock import REAL_CLOCK, Clock
from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.pool.settings import StoreSettings
from ascend_overlay.connectors.transport import mooncake
from ascend_overlay.connectors.transport.peers import own_host
from ascend_overlay.errors import OverlayError

BACKOFF_SECONDS = 3.0  # after the master failed, as each call to it would take as long again
_CONNECT_SECONDS = 3.0
_LOCAL_BUFFER_BYTES = 2**20  # for calls that we do not make
_TAKEN = (-705, -600)  # the key exists, or somebody is writing it
_NO_MASTER = (-900, -901)
_MEANINGS = {
    -200: "the pool is full",
    -703: "an object is not complete",
    -704: "an object has been evicted",
    -707: "a lease has expired",
    -800: "the server that holds an object does not answer",
    -900: "the master cannot be reached",
    -901: "the master does not answer",
}

Places = Sequence[int]  # an address for each key


def check_master(settings: StoreSettings) -> None:
    """Raise at once if no master listens. Mooncake would try for 90 s, holding the GIL."""
    if master := settings.master:
        try:
            socket.create_connection(master, _CONNECT_SECONDS).close()
        except OSError as error:
            raise OverlayError(
                f"No mooncake_master answers at {master}: {error.strerror or error}. Start one, or "
                "correct master_server_address or MOONCAKE_MASTER."
            ) from None


class Store:
    def __init__(
        self, settings: StoreSettings, segment_bytes: int, clock: Clock = REAL_CLOCK
    ) -> None:
        self._clock = clock
        check_master(settings)
        self._client = client = mooncake.load("store").MooncakeDistributedStore()
        self._backoff_until = 0.0
        self._unrevoked: list[str] = []
        with mooncake.forced_protocol(settings.protocol):
            code = client.setup(
                own_host(),
                settings.metadata_server,
                int(segment_bytes),
                _LOCAL_BUFFER_BYTES,
                settings.protocol,
                settings.device_name,
                settings.master_server_address,
                tenant_id=settings.tenant_id,
            )
        if code:
            raise OverlayError(
                f"Mooncake cannot join the pool at {settings.master_server_address} (error "
                f"{code}; see its log above). Check the master, metadata_server and "
                "global_segment_size."
            )
        self.register, self.unregister = client.register_buffer, client.unregister_buffer

    def close(self) -> None:
        self._client.close()

    def has(self, keys: list[str]) -> list[bool]:
        return [code == 1 for code in self._call(self._client.batch_is_exist, keys)]

    def get(self, keys: list[str], places: Places, nbytes: int) -> None:
        """Read whole objects. No key may repeat: Mooncake would fill only its last place."""
        self._call(self._client.batch_get_into_multi_buffers, keys, *_each(places, nbytes))

    def put(self, keys: list[str], places: Places, nbytes: int) -> None:
        self._call(self._client.batch_put_from_multi_buffers, keys, *_each(places, nbytes))

    def begin_reading(self, keys: list[str]) -> None:
        """Open read sessions on `keys`, which also renews Mooncake's leases on them."""
        self._call(self._client.batch_get_session_start, keys)

    def read(self, keys: list[str], places: Places, nbytes: int, offset: int) -> None:
        self._call(
            self._client.batch_get_into_multi_buffer_ranges, keys, *_each(places, nbytes, offset)
        )

    def end_reading(self, keys: list[str]) -> None:
        self._client.batch_get_session_end(keys)

    def begin_writing(self, keys: list[str], nbytes: int) -> list[str]:
        """Reserve objects, and return the keys that nobody else has written or is writing."""
        self.revoke([])
        self._check_backoff()
        codes = self._client.batch_put_session_start(keys, [nbytes] * len(keys))
        ours = [key for key, code in zip(keys, codes, strict=True) if code == 0]
        try:
            self._check([code for code in codes if code not in _TAKEN])
        except TransferError:
            self.revoke(ours)
            raise
        return ours

    def write(self, keys: list[str], places: Places, nbytes: int, offset: int) -> None:
        self._call(
            self._client.batch_put_from_multi_buffer_ranges, keys, *_each(places, nbytes, offset)
        )

    def publish(self, keys: list[str]) -> None:
        self._call(self._client.batch_put_session_end, keys)

    def revoke(self, keys: list[str]) -> None:
        """Drop unpublished objects. With no master it is retried, as the keys stay locked."""
        self._unrevoked += keys
        with suppress(TransferError):
            self._check_backoff()
            keys, self._unrevoked = self._unrevoked, []
            codes = self._client.batch_put_session_revoke(keys) if keys else []
            self._unrevoked = [k for k, code in zip(keys, codes, strict=True) if code in _NO_MASTER]
            self._check(codes)

    def remove(self, keys: list[str]) -> None:
        with suppress(TransferError):
            self._call(self._client.batch_remove, keys, True)  # whoever has leased them

    def _call(
        self, function: Callable[..., list[int]], keys: list[str], *args: object
    ) -> list[int]:
        self._check_backoff()
        codes = function(keys, *args) if keys else []
        self._check(codes)
        return codes

    def _check_backoff(self) -> None:
        if self._clock.now() < self._backoff_until:
            raise TransferError("the master failed a moment ago")

    def _check(self, codes: list[int]) -> None:
        if (worst := min(codes, default=0)) < 0:
            if worst in _NO_MASTER:
                self._backoff_until = self._clock.now() + BACKOFF_SECONDS
            raise TransferError(f"{_MEANINGS.get(worst, 'Mooncake failed')} (error {worst})")


def _each(places: Places, *same: int) -> list[list[list[int]]]:
    return [[[place] for place in places], *([[value]] * len(places) for value in same)]
