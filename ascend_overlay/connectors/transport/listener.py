"""Answers peers, with a thread for each connection."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ascend_overlay.connectors.failure import TransferError, describe
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.connection import Connection
from ascend_overlay.connectors.transport.messages import Message, Refused
from ascend_overlay.errors import OverlayError

MAX_CONNECTIONS = 512
_PULSE_SECONDS = 1.0


class Listener:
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
        self._threads = [_started(self._accept), _started(self._pulse)]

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

    def _pulse(self) -> None:
        while not self._closing.wait(_PULSE_SECONDS):
            for connection in self._serving:
                connection.reassure()

    def _serve(self, connection: Connection) -> None:
        try:
            while True:
                connection.send(self._answer(connection, connection.receive(Message)))
        except Exception as error:
            _refuse(connection, describe(error))


def _refuse(connection: Connection, reason: str) -> None:
    with suppress(TransferError):
        if not connection.is_broken:
            connection.send(Refused(reason))
    connection.close()


def _started(work: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, name="kv-listener", daemon=True)
    thread.start()
    return thread
