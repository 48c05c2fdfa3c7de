"""Messages inside a stream's bytes, for WebSockets and gRPC.

A message is a kind, a length and a payload. The link sees only bytes, so it cuts and joins
messages of any size under the same flow control as an HTTP body.
"""

import struct
from collections.abc import Sequence
from typing import Final, NamedTuple

import msgpack

BINARY: Final = 0
TEXT: Final = 1
CLOSE: Final = 2  # a WebSocket's close code and reason
STATUS: Final = 3  # a `Status`, in msgpack
COMPRESSION: Final = 4  # one byte: the gRPC algorithm; it counts only before the first message

_START = struct.Struct(">BI")


class Status(NamedTuple):
    """The end of a gRPC call."""

    code: str  # its name
    details: str
    trailers: Sequence[tuple[str, str | bytes]]


def encode(kind: int, payload: bytes | bytearray | memoryview) -> bytes:
    return _START.pack(kind, len(payload)) + payload


def encode_close(code: int, reason: str = "") -> bytes:
    return encode(CLOSE, code.to_bytes(2, "big") + reason.encode())


def decode_close(payload: bytes) -> tuple[int, str]:
    return int.from_bytes(payload[:2], "big"), payload[2:].decode(errors="replace")


def decode_status(payload: bytes) -> Status:
    """Raises ValueError if it is garbled."""
    match msgpack.unpackb(payload, use_list=False):
        case (str(code), str(details), tuple(trailers), *_):
            if all(isinstance(trailer, tuple) and len(trailer) == 2 for trailer in trailers):
                return Status(code, details, trailers)
    raise ValueError("a gRPC status is garbled")


class MessageDecoder:
    def __init__(self) -> None:
        self.size = 0  # of the message that is not yet whole
        self._parts: list[bytes] = []
        self._missing = 0

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        if self._parts:
            self._parts.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                self.size += len(data)
                return []
            data = b"".join(self._parts)
            self._parts.clear()
            self.size = 0

        messages = []
        position, end = 0, len(data)
        while position < end:
            kind, size = _START.unpack_from(data, position) if end - position >= 5 else (0, 0)
            stop = position + 5 + size
            if stop > end:
                self._parts.append(data[position:])
                self.size, self._missing = end - position, stop - end
                break
            messages.append((kind, data[position + 5 : stop]))
            position = stop
        return messages
