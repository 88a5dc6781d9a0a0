"""Typed messages over TCP. Only silence times out: a peer at work says so every second."""

import socket
import struct
import threading
from contextlib import suppress
from typing import TypeVar

import msgspec

from ascend_overlay.connectors.failure import CALLED_OFF, TransferError
from ascend_overlay.connectors.transport import messages
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import Alive, Message, Refused

M = TypeVar("M", bound=Message)

SILENCE_SECONDS = 10.0
_MARK = b"AOKV"
_HEADER = struct.Struct("<4sHI")  # the mark, the version and the length
_DECODER = msgspec.msgpack.Decoder(messages.AnyMessage)


class SilenceError(TransferError):
    pass


class Connection:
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
            self._owes_answer = isinstance(message, Alive)
            try:
                self._link.sendall(_HEADER.pack(_MARK, messages.VERSION, len(body)) + body)
            except OSError as error:
                raise self._broken(error) from None

    def receive(self, expected: type[M]) -> M:
        while isinstance(message := self._next(), Alive):
            pass
        if isinstance(message, Refused):
            raise TransferError(self.quote(message))
        if not isinstance(message, expected):
            raise TransferError(f"{self.peer} sent {type(message).__name__} out of turn")
        self._owes_answer = True
        return message

    def quote(self, refusal: Refused) -> str:
        reason = refusal.reason
        return reason if reason == CALLED_OFF else f"{self.peer} answered that {reason}"

    def reassure(self) -> None:
        # Never waits, as one thread does this for all connections.
        if self._sending.acquire(blocking=False):
            with suppress(TransferError):
                if self._owes_answer and not self.is_broken:
                    self.send(Alive())
            self._sending.release()

    def is_idle(self) -> bool:
        """False once the peer has hung up."""
        self._link.setblocking(False)
        try:
            self._link.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            self._link.settimeout(SILENCE_SECONDS)
        return False

    def interrupt(self) -> None:
        """From another thread, which wakes whoever waits on it."""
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
        return lost(self.peer, error)


def lost(peer: Address, error: OSError) -> TransferError:
    if isinstance(error, TimeoutError):
        return SilenceError(f"{peer} has not answered for {SILENCE_SECONDS:.0f} s")
    return TransferError(f"{peer} cannot be reached: {error.strerror or error}")
