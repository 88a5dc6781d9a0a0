"""Sends and answers typed messages over TCP.

Only silence times out: a peer that is still working sends a heartbeat every second.
"""

import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec

from ascend_overlay.connectors.errors import CANCELLED, TransferError, TransferFailure, failure_of
from ascend_overlay.connectors.transport import messages
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import Heartbeat, Message, Refused
from ascend_overlay.errors import OverlayError

M = TypeVar("M", bound=Message)

SILENCE_SECONDS = 10.0
_MARK = b"AOKV"
_HEADER = struct.Struct("<4sHI")  # the mark, the version and the length
_DECODER = msgspec.msgpack.Decoder(messages.AnyMessage)


class PeerTimeoutError(TransferError):
    """The peer has sent nothing for SILENCE_SECONDS."""


class Connection:
    """One TCP connection, on which requests and answers alternate."""

    def __init__(self, link: socket.socket, peer: Address) -> None:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.settimeout(SILENCE_SECONDS)
        self.peer, self._link = peer, link
        self.is_broken = False
        self._sending = threading.RLock()
        self._owes_answer = False

    def ask(self, message: Message, answer: type[M]) -> M:
        self.send(message)
        return self.receive(answer)

    def send(self, message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        with self._sending:
            self._owes_answer = isinstance(message, Heartbeat)
            try:
                self._link.sendall(_HEADER.pack(_MARK, messages.VERSION, len(body)) + body)
            except OSError as error:
                raise self._broken(error) from None

    def receive(self, expected: type[M]) -> M:
        while isinstance(message := self._next(), Heartbeat):
            pass
        if isinstance(message, Refused):
            raise TransferError(self.failure_in(message))
        if not isinstance(message, expected):
            raise TransferError(f"{self.peer} sent {type(message).__name__} out of turn")
        self._owes_answer = True
        return message

    def failure_in(self, refusal: Refused) -> TransferFailure:
        """Return the failure that a refusal reports, naming the peer."""
        failure = messages.decode_failure(refusal.reason)
        return (
            failure
            if failure.is_cancelled
            else TransferFailure(f"{self.peer} answered that {failure}")
        )

    def send_heartbeat(self) -> None:
        """Tell the peer that its answer is still being worked on, if one is owed."""
        # Never waits, as one thread does this for all connections.
        if self._sending.acquire(blocking=False):
            with suppress(TransferError):
                if self._owes_answer and not self.is_broken:
                    self.send(Heartbeat())
            self._sending.release()

    def is_idle(self) -> bool:
        """Return whether the connection can be reused: it is open, and has nothing unread."""
        self._link.setblocking(False)
        try:
            self._link.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            self._link.settimeout(SILENCE_SECONDS)
        return False

    def interrupt(self) -> None:
        """Break the connection from another thread, which wakes the one that waits on it."""
        self.is_broken = True
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self.is_broken = True
            self._link.close()

    def _next(self) -> Message:
        mark, version, length = _HEADER.unpack(self._read(_HEADER.size))
        if mark != _MARK:
            raise TransferError(f"{self.peer} is no KV connector of ascend-overlay")
        if version != messages.VERSION:
            raise TransferError(
                f"{self.peer} speaks version {version} of the side channel, and its peer "
                f"{messages.VERSION}. Install the same ascend-overlay on both"
            )
        if length > messages.MAX_BYTES:
            raise TransferError(f"a message has {length:,} bytes of at most {messages.MAX_BYTES:,}")
        try:
            return _DECODER.decode(self._read(length))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TransferError(f"{self.peer} sent a malformed message: {error}") from None

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        try:
            while len(data) < length:
                if not (more := self._link.recv(min(length - len(data), 2**20))):
                    raise ConnectionResetError("it hung up")
                data += more
        except OSError as error:
            raise self._broken(error) from None
        return data

    def _broken(self, error: OSError) -> TransferError:
        self.is_broken = True
        return _connection_error(self.peer, error)


def _connection_error(peer: Address, error: OSError) -> TransferError:
    if isinstance(error, TimeoutError):
        return PeerTimeoutError(f"{peer} has not answered for {SILENCE_SECONDS:.0f} s")
    return TransferError(f"{peer} cannot be reached: {error.strerror or error}")


_KEPT_SECONDS = SILENCE_SECONDS / 2  # well before the peer hangs up
# So that all that queued for a frozen peer fails now, and not each after its own wait.
_BACKOFF_SECONDS = 1.0


class ConnectionPool:
    """Opens connections to peers, and keeps idle ones for a few seconds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[float, Connection]] = []
        self._busy: set[Connection] = set()
        self._silent: dict[Address, tuple[float, str]] = {}
        self._is_closed = False

    @contextmanager
    def connection(self, peer: Address) -> Iterator[Connection]:
        with self._lock:
            now = time.monotonic()
            self._silent = {key: entry for key, entry in self._silent.items() if entry[0] > now}
            if peer in self._silent:
                raise TransferError(self._silent[peer][1])
        try:
            with self._using(self._take_idle(peer) or _connect(peer)) as connection:
                yield connection
        except PeerTimeoutError as error:
            with self._lock:
                self._silent[peer] = time.monotonic() + _BACKOFF_SECONDS, str(error)
            raise

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for connection in self._busy:
                connection.interrupt()
            while self._idle:
                self._idle.pop()[1].close()

    @contextmanager
    def _using(self, connection: Connection) -> Iterator[Connection]:
        try:
            with self._lock:
                if self._is_closed:
                    raise TransferError(CANCELLED)
                self._busy.add(connection)
            yield connection
        except BaseException:
            connection.is_broken = True  # it is in the middle of an exchange
            raise
        finally:
            with self._lock:
                self._busy.discard(connection)
                if connection.is_broken:
                    connection.close()
                else:
                    self._idle.append((time.monotonic() + _KEPT_SECONDS, connection))

    def _take_idle(self, peer: Address) -> Connection | None:
        with self._lock:
            while self._idle and self._idle[0][0] < time.monotonic():
                self._idle.pop(0)[1].close()
            for entry in [entry for entry in reversed(self._idle) if entry[1].peer == peer]:
                self._idle.remove(entry)
                if entry[1].is_idle():
                    return entry[1]
                entry[1].close()
        return None


def _connect(peer: Address) -> Connection:
    try:
        return Connection(socket.create_connection(peer, SILENCE_SECONDS), peer)
    except OSError as error:
        raise _connection_error(peer, error) from None


MAX_CONNECTIONS = 512
_HEARTBEAT_SECONDS = 1.0


class Listener:
    """Answers peers' messages, with a thread for each connection."""

    def __init__(self, address: Address, answer: Callable[[Connection, Message], Message]) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server(address, family=family, backlog=MAX_CONNECTIONS)
        except (OSError, OverflowError) as error:
            raise OverlayError(
                f"The KV connector cannot listen on port {address.port} of {address.host}: "
                f"{getattr(error, 'strerror', None) or error}. Give this server a kv_port of its "
                "own, and check VLLM_HOST_IP."
            ) from None
        self.address = address._replace(port=self._socket.getsockname()[1])
        self._answer = answer
        self._closing = threading.Event()
        self._serving: dict[Connection, threading.Thread] = {}
        self._threads = [_started(self._accept), _started(self._heartbeat_loop)]

    def close(self) -> None:
        self._closing.set()
        self._socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._socket.close()
        for connection, thread in self._serving.items():
            connection.interrupt()
            thread.join()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                link, peer = self._socket.accept()
                connection = Connection(link, Address(*peer[:2]))
            except OSError:  # closing, or out of descriptors for now
                self._closing.wait(0.1)
                continue
            serving = {key: thread for key, thread in self._serving.items() if thread.is_alive()}
            if len(serving) < MAX_CONNECTIONS:
                self._serving = serving | {connection: _started(self._serve, connection)}
            else:
                _refuse(connection, f"it has {MAX_CONNECTIONS} connections already")

    def _heartbeat_loop(self) -> None:
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            for connection in self._serving:
                connection.send_heartbeat()

    def _serve(self, connection: Connection) -> None:
        try:
            while True:
                connection.send(self._answer(connection, connection.receive(Message)))
        except Exception as error:
            _refuse(connection, failure_of(error).reason)


def _refuse(connection: Connection, reason: str) -> None:
    with suppress(TransferError):
        if not connection.is_broken:
            connection.send(Refused(reason))
    connection.close()


def _started(work: Callable[..., None], *args: Connection) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, name="kv-listener", daemon=True)
    thread.start()
    return thread
