"""The blocks that carry a channel's frames.

A block is a 4-byte length and a msgpack array of frames.

A large piece of a request's body has a bulk block to itself, so that neither end copies it: a
length with its top bit set, the stream id, whether more follows, and the bytes. It reads as `Data`.
"""

import struct
from typing import Any, Final

import msgpack

from .frames import NUMBERS, Data, ProtocolError

# Room for a full window, a request head and the frames that share their block.
MAX_LINK_BLOCK: Final = 4 * 1024 * 1024
# A table snapshot is one message.
MAX_CONTROL_BLOCK: Final = 64 * 1024 * 1024

_LENGTH = struct.Struct(">I")
_BLOCK_START = struct.Struct(">IBI")
_MSGPACK_ARRAY32 = 0xDD
_BULK_START = struct.Struct(">IQ?")
_BULK_BIT = 1 << 31


def encode_block(packed_frames: list[bytes], size: int) -> bytes:
    """Join frames that are already packed; `size` is their total length."""
    start = _BLOCK_START.pack(size + 5, _MSGPACK_ARRAY32, len(packed_frames))
    return b"".join([start, *packed_frames])


def encode_bulk_start(stream: int, size: int, more: bool) -> bytes:
    return _BULK_START.pack(_BULK_BIT | size, stream, more)


class BlockDecoder:
    """Turns bytes, however they are split, back into frames."""

    def __init__(self, max_block: int) -> None:
        self._max_block = max_block
        self._parts: list[bytes] = []
        self._missing = 0
        self._bulk_left = 0
        self._bulk_of = (0, False)

    def feed(self, data: memoryview) -> list[Any]:
        """Keeps no reference to `data`."""
        if self._parts:
            self._parts.append(bytes(data))
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = memoryview(b"".join(self._parts))
            self._parts.clear()

        frames: list[Any] = []
        position, end = 0, len(data)
        while position < end:
            if self._bulk_left:
                piece = bytes(data[position : position + self._bulk_left])
                position += len(piece)
                self._bulk_left -= len(piece)
                stream, more = self._bulk_of
                frames.append((NUMBERS[Data], stream, piece, more or self._bulk_left > 0))
                continue
            length = _LENGTH.unpack_from(data, position)[0] if end - position >= 4 else 0
            size = length & ~_BULK_BIT
            if size > self._max_block:
                raise ProtocolError(f"a block of {size} bytes is over the limit")
            stop = position + (4 + size if size == length else _BULK_START.size)
            if stop > end:
                self._parts.append(bytes(data[position:]))
                self._missing = stop - end
                break
            if size == length:
                frames += _unpack(data[position + 4 : stop])
            else:
                self._bulk_left, self._bulk_of = size, _BULK_START.unpack_from(data, position)[1:]
            position = stop
        return frames


def _unpack(block: memoryview) -> tuple[Any, ...]:
    try:
        frames = msgpack.unpackb(block, use_list=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a block is garbled: {error!r}") from None
    if not isinstance(frames, tuple):
        raise ProtocolError("a block is not a list of frames")
    return frames
