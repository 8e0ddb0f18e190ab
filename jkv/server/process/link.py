"""The socket between the server's process and the engine's. Each message is a length and a pickle.

The server sends a `Launch`, and then lists of commands, each `(method, *arguments)`. The engine sends tuples
of `(kind, *values)`, among them one of the kind "events" for each step.
"""

import contextlib
import pickle
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

_LENGTH = struct.Struct("<Q")


def encode(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Recovers the messages from a stream of bytes that arrives in pieces of any size."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        """Yields each message that `data` completes."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            yield message


class BlockingLink:
    """The engine's end of the socket. Any thread may send, and one at a time may receive."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self._messages = self._read_messages()
        self._lock = threading.Lock()

    def receive(self) -> Any:
        """The next message, or None once the server has closed its end."""
        return next(self._messages, None)

    def send(self, *message: Any) -> None:
        data = encode(message)
        with self._lock, contextlib.suppress(OSError):  # If the server is gone, `receive` reports it.
            self.socket.sendall(data)

    def _read_messages(self) -> Iterator[Any]:
        decoder = Decoder()
        with contextlib.suppress(OSError):
            while data := self.socket.recv(2**16):
                yield from decoder.feed(data)
