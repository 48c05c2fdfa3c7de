"""Messages inside a stream's bytes, for WebSockets and gRPC.

A message is a kind, a length and a payload. The link sees only bytes, so it cuts and joins
messages of any size under the same flow control as an HTTP body.
"""

import struct
from collections.abc import Sequence
from typing import Final, NamedTuple

import msgpack

from .frames import build

BINARY: Final = 0
TEXT: Final = 1
CLOSE: Final = 2  # a WebSocket's close code and reason
STATUS: Final = 3  # a `Status`, in msgpack
COMPRESSION: Final = 4  # one byte: the gRPC algorithm; it counts only before the first message

_START = struct.Struct(">BI")
START_SIZE: Final = _START.size


class Status(NamedTuple):
    """The end of a gRPC call."""

    code: str  # its name
    details: str
    trailers: Sequence[tuple[str, str | bytes]]


def encode(kind: int, payload: bytes | bytearray | memoryview) -> bytes:
    return _START.pack(kind, len(payload)) + payload


def encode_start(kind: int, size: int) -> bytes:
    """For a payload that follows by itself, because it is too large to copy."""
    return _START.pack(kind, size)


def encode_close(code: int, reason: str = "") -> bytes:
    return encode(CLOSE, code.to_bytes(2, "big") + reason.encode())


def decode_close(payload: bytes) -> tuple[int, str]:
    return int.from_bytes(payload[:2], "big"), payload[2:].decode(errors="replace")


def decode_status(payload: bytes) -> Status:
    """Raises ValueError if it is garbled."""
    fields = msgpack.unpackb(payload, use_list=False)
    if type(fields) is tuple and len(fields) >= 3:
        code, details, trailers = fields = fields[:3]
        if type(code) is str and type(details) is str and type(trailers) is tuple:
            for trailer in trailers:
                if type(trailer) is not tuple or len(trailer) != 2:
                    break
            else:
                return build(Status, fields)
    raise ValueError("a gRPC status is garbled")


class MessageDecoder:
    def __init__(self) -> None:
        self.size = 0  # of the message that is not yet whole
        self._start = b""  # its first bytes, until they hold its kind and length
        self._kind = self._missing = 0
        self._parts: list[bytes] = []  # of its payload alone, so that one join makes the only copy

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        if len(data) < self._missing:
            self._parts.append(data)
            self._missing -= len(data)
            self.size += len(data)
            return []
        messages = []
        if position := self._missing:
            messages.append((self._kind, b"".join((*self._parts, data[:position]))))
            self._parts.clear()
            self._missing = 0
        elif self._start:
            data, self._start = self._start + data, b""

        end = len(data)
        while position < end:
            if end - position < 5:
                self._start = bytes(data[position:])
                break
            kind, size = _START.unpack_from(data, position)
            stop = position + 5 + size
            if stop > end:
                self._kind, self._missing = kind, stop - end
                self._parts.append(data[position + 5 :])
                break
            messages.append((kind, data[position + 5 : stop]))
            position = stop
        self.size = end - position
        return messages
