"""gRPC clients that misbehave, written frame by frame because a real client would not.

Each function takes a loopback port, and returns the open connection. They call the methods of
`tests/apps/echo.proto`; `metadata` is a list of pairs of text.
"""

import contextlib
import socket
import struct
import threading

from tests.apps.echo_pb2 import Note

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW = 4
_FRAME = 16384
MIB = 2**20


def framed(message, declared=None, compressed=False):
    return struct.pack(">?I", compressed, len(message) if declared is None else declared) + message


class RawGrpc:
    """An HTTP/2 connection. It answers pings, and gives a call room only for `window` bytes."""

    def __init__(self, port, window=65535):
        self.sock = socket.create_connection(("127.0.0.1", port), 30)
        self.sock.settimeout(None)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.ended = set()  # the streams that the server has ended
        self.closed = False
        self.received = 0
        self._next_stream = 1
        self._initial_window = 65535
        self._windows = {0: 0}  # beyond the initial one
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        with contextlib.suppress(OSError):
            self.sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW, window))
        self.give_room(0, 2**30)
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def open(self, method, metadata=()):
        path = method if method.startswith("/") else f"/gatewaytest.Echo/{method}"
        fields = [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "a")]
        fields += [("content-type", "application/grpc"), ("te", "trailers"), *metadata]
        block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in fields)
        stream, self._next_stream = self._next_stream, self._next_stream + 2
        self._windows[stream] = 0
        self._frame(_HEADERS, _END_HEADERS, stream, block)
        return stream

    def send(self, stream, data, end=False, patience=30):
        """Returns how much the server took before it ended the call, or left it waiting."""

        def room():
            own = self._windows[stream] + self._initial_window
            return min(own, self._windows[0] + 65535, _FRAME)

        position = 0
        while position < len(data):
            with self._changed:
                self._changed.wait_for(lambda: room() > 0 or self.has_ended(stream), patience)
                if self.has_ended(stream) or room() <= 0:
                    return position
                piece = data[position : position + room()]
                self._windows[stream] -= len(piece)
                self._windows[0] -= len(piece)
            self._frame(_DATA, 0, stream, piece)
            position += len(piece)
        if end:
            self._frame(_DATA, _END_STREAM, stream)
        return position

    def give_room(self, stream, size):
        self._frame(_WINDOW, 0, stream, struct.pack(">I", size))

    def wait_for_answer(self, stream):
        with self._changed:
            if not self._changed.wait_for(lambda: self.received or self.has_ended(stream), 120):
                raise TimeoutError("the call was neither answered nor ended")

    def has_ended(self, stream):
        return self.closed or stream in self.ended

    def close(self, reset=False):
        with contextlib.suppress(OSError):
            if reset:
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.sock.shutdown(socket.SHUT_RD if reset else socket.SHUT_RDWR)
        self.sock.close()

    def _frame(self, kind, flags, stream, payload=b""):
        start = len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream)
        with self._writing, contextlib.suppress(OSError):
            self.sock.sendall(start + payload)

    def _read(self):
        with contextlib.suppress(OSError), self.sock.makefile("rb") as file:
            while len(start := file.read(9)) == 9:
                payload = file.read(int.from_bytes(start[:3], "big"))
                self._on_frame(*struct.unpack(">BBI", start[3:]), payload)
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def _on_frame(self, kind, flags, stream, payload):
        if kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._frame(kind, _ACK, 0, payload if kind == _PING else b"")
        with self._changed:
            if kind == _SETTINGS:
                settings = dict(struct.iter_unpack(">HI", payload))
                self._initial_window = settings.get(_INITIAL_WINDOW, self._initial_window)
            elif kind == _WINDOW:
                self._windows[stream] += int.from_bytes(payload, "big")
            elif kind == _DATA:
                self.received += len(payload)
            elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
                self.ended.add(stream)
            self._changed.notify_all()


def _literal(text):
    assert len(text) < 127
    return bytes([len(text)]) + text.encode()


def _call(port, method, data, metadata, end=False, patience=30, window=65535):
    client = RawGrpc(port, window)
    client.send(client.open(method, metadata), data, end, patience)
    return client


def stop_reading(port, metadata=(), count=10_000, size=64 * 1024):
    request = Note(count=count, data=bytes(size)).SerializeToString()
    return _call(port, "ServerStream", framed(request), metadata, end=True)


def stop_sending(port, metadata=()):
    return _call(port, "ClientStream", framed(Note(text="a").SerializeToString()), metadata)


def reset(port, metadata=()):
    """In the middle of a response."""
    client = stop_reading(port, metadata)
    client.wait_for_answer(1)
    client.close(reset=True)
    return client


def half_send(port, metadata=(), size=8 * MIB, method="Unary"):
    return _call(port, method, framed(bytes(size), declared=2 * size), metadata)


def oversize(port, metadata=(), size=8 * MIB):
    """Set `max_grpc_message` below `size`."""
    request = Note(data=bytes(size)).SerializeToString()
    return _call(port, "Unary", framed(request), metadata, end=True)


def flood(port, metadata=(), count=20_000):
    """Empty messages, whose answers it does not take."""
    return _call(port, "Bidi", framed(b"") * count, metadata, patience=1, window=500)
