"""HTTP/2 frame by frame, for what no client library would send."""

from typing import NamedTuple

import hpack

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(6, 10)
END_STREAM, END_HEADERS = 1, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    payload: bytes

    @property
    def status(self):
        """Only of a connection's first response, as later ones may refer to it."""
        return int(hpack.Decoder().decode(self.payload)[0][1])


def frame(kind, stream=0, payload=b"", flags=0):
    header = len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big")
    return header + payload


def word(number):
    return number.to_bytes(4, "big")


SETTINGS_ACK = frame(SETTINGS, flags=1)
OPEN_WINDOWS = frame(SETTINGS, 0, b"\0\4" + word(2**30)) + frame(WINDOW_UPDATE, 0, word(2**30))


def request(stream, path, *headers, method="GET", end=True):
    fields = [(":method", method), (":scheme", "http"), (":authority", "x"), (":path", path)]
    never_indexed = [(name, value, True) for name, value in (*fields, *headers)]
    block = hpack.Encoder().encode(never_indexed, huffman=False)
    return frame(HEADERS, stream, block, END_HEADERS | END_STREAM * end)


def cancel(stream):
    return frame(RST_STREAM, stream, word(8))


def connect(target, *frames):
    sock = target.connect()
    sock.sendall(b"".join([PREFACE, frame(SETTINGS), *frames]))
    return sock


def read_frames(sock):
    """Until the connection ends."""
    while header := _read(sock, 9):
        payload = _read(sock, int.from_bytes(header[:3], "big"))
        yield Frame(header[3], header[4], int.from_bytes(header[5:], "big"), payload)


def read_until(sock, kind):
    for each in read_frames(sock):
        if each.kind == kind:
            return each
    raise ConnectionError(f"the connection ended without a frame of type {kind}")


def _read(sock, size):
    data = b""
    while len(data) < size and (piece := sock.recv(size - len(data))):
        data += piece
    return data
