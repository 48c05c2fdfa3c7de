"""A connection that carries frames. Frames sent in one turn of the loop leave together.

Frames travel in blocks. A block is a 4-byte length, then a msgpack array of frames.

A large piece of a request's body gets a bulk block of its own, which saves copying it through
msgpack. A bulk block is a length with its top bit set, the stream id, whether more follows, and
the bytes. The reader sees it as `Data` frames.

An attachment is a bulk block with the second bit set too. The kernel writes it straight into the
`bytes` object that the reader gets, in one `Attachment` frame.
"""

import asyncio
import functools
import io
import logging
import struct
import threading
from collections.abc import Callable
from typing import Any, Final, cast

import msgpack

from .frames import BULK_PIECE, NUMBERS, PIECE, Attachment, Data, ProtocolError, encode

logger = logging.getLogger(__name__)

# Room for a full window, a request head and the frames that share their block.
MAX_LINK_BLOCK: Final = 4 * 1024 * 1024
# A table snapshot is one message.
MAX_CONTROL_BLOCK: Final = 64 * 1024 * 1024

_LENGTH = struct.Struct(">I")
_BLOCK_START = struct.Struct(">IBI")
_MSGPACK_ARRAY32 = 0xDD
_BULK_START = struct.Struct(">IQ?")
_BULK_BIT = 1 << 31
_ATTACHMENT_BITS = 3 << 30
_DATA, _ATTACHMENT = NUMBERS[Data], NUMBERS[Attachment]
_ARRAY_START = 5  # bytes of a msgpack array's type and length

# Flow control keeps the unsent bytes for a working peer far below this.
_MAX_UNSENT = 1024 * 1024 * 1024
# Writing in several parts lets the peer work on the first frames while we make the rest.
_FRAMES_PER_WRITE = 32
_READ_SIZE = 1024 * 1024
# The part of an attachment that arrives in the same read as its header must be copied. So a link
# that allows attachments reads less at once.
_SHORT_READ_SIZE = 64 * 1024
_REUSED_MEMORY = 16 * 1024 * 1024

Pack = Callable[[Any], bytes]

_this_thread = threading.local()


def encode_block(packed_frames: list[bytes], size: int) -> bytes:
    """Join frames that are already packed; `size` is their total length."""
    start = _BLOCK_START.pack(size + _ARRAY_START, _MSGPACK_ARRAY32, len(packed_frames))
    return b"".join([start, *packed_frames])


def encode_bulk_start(stream: int, size: int, more: bool) -> bytes:
    return _BULK_START.pack(_BULK_BIT | size, stream, more)


def encode_attachment_start(stream: int, size: int) -> bytes:
    return _BULK_START.pack(_ATTACHMENT_BITS | size, stream, False)


@functools.cache
def _reuse_freed_memory() -> None:
    """Makes glibc reuse the memory of large bodies, which saves their page faults.

    glibc maps a large block afresh and unmaps it when it is freed, unless it has freed a larger one
    before. So this allocates and frees one such block, without touching its pages.
    """
    bytes(_REUSED_MEMORY)


class BlockDecoder:
    """Turns bytes, however they are split, back into frames."""

    def __init__(self, max_block: int) -> None:
        self._max_block = max_block
        self._parts: list[bytes] = []
        self._missing = 0
        self._bulk_left = 0
        self._bulk_of = (0, False)  # the open bulk block's stream id, and whether more follows
        self.takes_attachments = False
        self.attachment: io.BytesIO | None = None  # being received; filled up to its position

    def room_in_attachment(self) -> memoryview | None:
        """Where to read to, in place of `feed`. Tell `filled` how much was read.

        The last byte is left to `feed`. A transport holds this view until it has reported its
        read, and `getvalue` makes a copy while there is a view.
        """
        if self.attachment is None or self._bulk_left == 1:
            return None
        return self.attachment.getbuffer()[-self._bulk_left : -1]

    def filled(self, size: int) -> None:
        assert self.attachment is not None
        self.attachment.seek(size, io.SEEK_CUR)
        self._bulk_left -= size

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
                piece = data[position : position + self._bulk_left]
                position += len(piece)
                self._bulk_left -= len(piece)
                stream, more = self._bulk_of
                if self.attachment is None:
                    frames.append((_DATA, stream, bytes(piece), more or self._bulk_left > 0))
                    continue
                self.attachment.write(piece)
                if not self._bulk_left:
                    frames.append((_ATTACHMENT, stream, self.attachment.getvalue()))
                    self.attachment = None
                continue
            length = _LENGTH.unpack_from(data, position)[0] if end - position >= 4 else 0
            is_attachment = length > _ATTACHMENT_BITS and self.takes_attachments
            size = length & ~(_ATTACHMENT_BITS if is_attachment else _BULK_BIT)
            if size > self._max_block and not is_attachment:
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
                _reuse_freed_memory()
                if is_attachment:
                    self.attachment = io.BytesIO(bytes(size))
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


def _read_buffer() -> memoryview:
    """A thread's channels share one buffer, because each empties it before the next one reads."""
    if not hasattr(_this_thread, "buffer"):
        _this_thread.buffer = memoryview(bytearray(_READ_SIZE))
    return cast(memoryview, _this_thread.buffer)


class FrameTooLarge(ValueError):
    """Raised to the sender, with nothing written: the peer would drop the whole connection."""


class Channel(asyncio.BufferedProtocol):
    """Holds incoming bytes unparsed until `start`, so that a handshake can come first."""

    def __init__(self, max_block: int) -> None:
        self.transport: asyncio.Transport
        self.closed = False
        self.key = b""  # on a listener's end, the one that the peer proved it holds
        self.after_frames: Callable[[], None] | None = None  # called after the frames of each read
        self.pack: Pack = msgpack.Packer().pack
        self._loop = asyncio.get_running_loop()
        self._buffer = _read_buffer()
        self._decoder = BlockDecoder(max_block)
        self._max_frame = max_block - _ARRAY_START
        self._outgoing: list[bytes] = []
        self._outgoing_size = 0
        self._max_unsent: float = _MAX_UNSENT
        self._reads_in_place = False
        self._early = bytearray()  # what has arrived before `start`
        self._early_arrived = asyncio.Event()
        self._on_frame: Callable[[Any], None] | None = None
        self._on_close: Callable[[], None] | None = None

    async def read_exactly(self, size: int) -> bytes:
        while len(self._early) < size:
            if self.closed:
                raise ConnectionResetError("the peer closed the connection")
            self._early_arrived.clear()
            self.transport.resume_reading()
            await self._early_arrived.wait()
        data = bytes(self._early[:size])
        del self._early[:size]
        return data

    def start(self, on_frame: Callable[[Any], None], on_close: Callable[[], None]) -> None:
        self._on_frame = on_frame
        was_closed = self.closed
        if not was_closed:
            self._on_close = on_close
            self.transport.resume_reading()
        if self._early:
            self._received(memoryview(bytes(self._early)))
            self._early.clear()
        if was_closed:
            self._loop.call_soon(on_close)

    def send(self, frame: Any) -> None:
        if not self._outgoing:
            self._loop.call_soon(self.flush)
        self.add(frame)

    def add(self, frame: Any) -> None:
        """Like `send`, for a caller that calls `flush` itself before the loop turns."""
        packed = self.pack(frame)
        size = self._outgoing_size + len(packed)
        if size > self._max_frame:
            self.flush()
            size = len(packed)
            if size > self._max_frame:
                raise FrameTooLarge(f"a frame of {size} bytes is over the limit")
            self._loop.call_soon(self.flush)
        self._outgoing.append(packed)
        self._outgoing_size = size
        if size >= PIECE or len(self._outgoing) >= _FRAMES_PER_WRITE:
            self.flush()
            if not self.closed and self.transport.get_write_buffer_size() > self._max_unsent:
                logger.warning("Dropped a peer that stopped reading.")
                self.abort()

    def send_data(self, stream: int, data: bytes, more: bool) -> None:
        if len(data) < BULK_PIECE:
            self.send(encode(Data(stream, data, more)))
        else:
            self._write_bulk(encode_bulk_start(stream, len(data), more), data)

    def allow_attachments(self) -> None:
        """For handle calls. No window bounds their attachments, but the callee's slots do."""
        self._decoder.takes_attachments, self._max_unsent = True, float("inf")
        self._buffer = self._buffer[:_SHORT_READ_SIZE]

    def attach(self, stream: int, data: bytes) -> None:
        _reuse_freed_memory()
        self._write_bulk(encode_attachment_start(stream, len(data)), data)

    def _write_bulk(self, start: bytes, data: bytes) -> None:
        self.flush()
        if not self.closed and not self.transport.is_closing():
            self.transport.writelines((start, data))

    def flush(self) -> None:
        if not self._outgoing:
            return
        block = encode_block(self._outgoing, self._outgoing_size)
        self._outgoing.clear()
        self._outgoing_size = 0
        if not self.closed and not self.transport.is_closing():
            self.transport.write(block)

    def close(self) -> None:
        self.flush()
        self.transport.close()

    def abort(self) -> None:
        self.closed = True
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        room = self._decoder.attachment and self._decoder.room_in_attachment()
        self._reads_in_place = room is not None
        return room or self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._reads_in_place:
            self._decoder.filled(nbytes)
        else:
            self._received(self._buffer[:nbytes])

    def _received(self, data: memoryview) -> None:
        on_frame = self._on_frame
        if on_frame is None:
            self._early += data
            self._early_arrived.set()
            self.transport.pause_reading()
            return
        try:
            for frame in self._decoder.feed(data):
                on_frame(frame)
        except Exception:
            # After a frame that could not be handled, the two ends no longer agree on anything.
            logger.exception("Dropped a connection after a frame that could not be handled.")
            self.abort()
        if self.after_frames is not None:
            self.after_frames()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._early_arrived.set()
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            on_close()
