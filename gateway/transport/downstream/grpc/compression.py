"""Inflates requests, which grpcio would do all at once, uncounted and with one limit for all.

With its own inflating turned off, grpcio drops the flag that marks a compressed message. But no
protobuf message starts as gzip does, and one that starts as zlib does fails zlib's checksum.
"""

import zlib
from collections.abc import Iterator

STARTS = (b"\x1f\x8b", b"\x78")

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INPUT_STEP = 64 * 1024
_OUTPUT_STEP = 256 * 1024


def inflate(message: bytes) -> Iterator[bytes]:
    """The message in pieces. Raises `zlib.error` unless it is one whole compressed stream."""
    inflater, view = zlib.decompressobj(_GZIP_OR_ZLIB), memoryview(message)
    for start in range(0, len(message), _INPUT_STEP):
        data: bytes | memoryview = view[start : start + _INPUT_STEP]
        while data and not inflater.eof:
            yield inflater.decompress(data, _OUTPUT_STEP)
            data = inflater.unconsumed_tail
        if data or inflater.unused_data:
            raise zlib.error("bytes follow the compressed stream")
    if not inflater.eof:
        raise zlib.error("the compressed stream is cut short")
