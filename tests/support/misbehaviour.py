"""HTTP, HTTP/2, WebSocket and model clients that misbehave at `tests.apps.target`, over loopback.

Each blocks until it has done its part, and returns its socket. One that is still open is the
gateway's to get rid of.
"""

import contextlib
import socket
import ssl
import struct
from typing import NamedTuple

from tests.support import http2

KIB, MIB = 2**10, 2**20
UPGRADE = (
    "connection: Upgrade",
    "upgrade: websocket",
    "sec-websocket-version: 13",
    "sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==",
)
BINARY, CONTINUATION, PING = 2, 0, 9


class Target(NamedTuple):
    port: int
    prefix: str = "/app"
    tls: ssl.SSLContext | None = None

    def connect(self):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * KIB)
        sock.settimeout(30)
        try:
            sock.connect(("127.0.0.1", self.port))
        except OSError:
            sock.close()
            raise
        return self.tls.wrap_socket(sock, server_hostname="localhost") if self.tls else sock

    def head(self, method, path, *lines):
        first = f"{method} {self.prefix}{path} HTTP/1.1"
        return "\r\n".join([first, "host: x", *lines, "", ""]).encode()

    def request(self, method, path, *lines):
        sock = self.connect()
        sock.sendall(self.head(method, path, *lines))
        return sock

    def websocket(self, path):
        sock = self.request("GET", path, *UPGRADE)
        head = read_head(sock)
        if not head.startswith(b"HTTP/1.1 101"):
            sock.close()
            raise ConnectionError(f"the handshake got {head[:40]!r}")
        return sock


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := sock.recv(1)):
        head += byte
    return head


def frame(opcode, size, fin=True):
    """A frame's header. Its mask is zero, so the payload follows as it is."""
    first = bytes([fin << 7 | opcode])
    if size < 126:
        return first + bytes([0x80 | size]) + bytes(4)
    return first + b"\xff" + size.to_bytes(8, "big") + bytes(4)


def push(sock, data, times=1, patience=0.15):
    """Send until the gateway stops reading, or closes."""
    sock.settimeout(patience)
    with contextlib.suppress(OSError):
        for _ in range(times):
            sock.sendall(data)
    sock.settimeout(30)
    return sock


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
    return sock


class Http:
    def stall(target):
        return target.request("GET", "/flood")

    def stall_after_closing_its_side(target):
        sock = target.request("GET", "/flood")
        read_head(sock)
        socket.socket.shutdown(sock, socket.SHUT_WR)
        return sock

    def reset(target):
        sock = target.request("GET", "/tokens")
        read_head(sock)
        return reset(sock)

    def reset_behind_an_unread_body(target):
        sock = target.request("POST", "/deaf", "transfer-encoding: chunked")
        return reset(push(sock, b"10000\r\n%s\r\n" % bytes(64 * KIB), 400))

    def reset_behind_a_pipelined_request(target):
        return reset(_pipelined(target))

    def close_behind_a_pipelined_request(target):
        (sock := _pipelined(target)).close()
        return sock

    def half_sent(target):
        return push(target.request("POST", "/echo", f"content-length: {MIB}"), bytes(MIB // 2))

    def half_sent_head(target):
        return push(target.connect(), target.head("GET", "/echo", "a: " + "b" * 30_000)[:-4])

    def oversized(target):
        """For a `max_body` of less than 64 MiB."""
        sock = target.request("POST", "/echo", "transfer-encoding: chunked")
        return push(sock, b"10000\r\n%s\r\n" % bytes(64 * KIB), 1024, patience=5)

    def flood(target):
        """It pipelines, and reads no answer."""
        requests = target.head("GET", "/echo") * 200 + target.head("GET", "/flood")
        return push(target.connect(), requests * 20)

    def flood_of_tiny_chunks(target):
        sock = target.request("POST", "/echo", "transfer-encoding: chunked")
        return push(sock, b"1\r\nx\r\n" * 50_000)


def _pipelined(target):
    sock = push(target.connect(), target.head("GET", "/deaf") + target.head("GET", "/echo"))
    sock.settimeout(0.1)
    with contextlib.suppress(TimeoutError):
        sock.recv(1)
    return sock


class Http2:
    def stall(target):
        """It gives no credit."""
        return http2.connect(target, http2.request(1, target.prefix + "/flood"))

    def stall_with_an_open_window(target):
        return http2.connect(target, http2.OPEN_WINDOWS, http2.request(1, target.prefix + "/flood"))

    def stall_after_closing_its_side(target):
        sock = Http2.stall_with_an_open_window(target)
        http2.read_until(sock, http2.HEADERS)
        socket.socket.shutdown(sock, socket.SHUT_WR)
        return sock

    def reset(target):
        sock = http2.connect(target, http2.request(1, target.prefix + "/tokens"))
        http2.read_until(sock, http2.HEADERS)
        return reset(sock)

    def reset_behind_an_unread_body(target):
        return reset(_upload(target, "/deaf", 60))

    def half_sent(target):
        return _upload(target, "/echo", 32, ("content-length", str(MIB)))

    def half_sent_head(target):
        return http2.connect(target, http2.frame(http2.HEADERS, 1, b"\x82"))

    def half_sent_head_beside_a_stream(target):
        first = http2.request(1, target.prefix + "/deaf")
        return http2.connect(target, first, http2.frame(http2.HEADERS, 3, b"\x82"))

    def oversized(target):
        return _upload(target, "/echo", 32, ("content-length", str(64 * MIB)))

    def flood(target):
        """Far more streams than it may open. It reads no answer."""
        requests = (http2.request(n, target.prefix + "/echo") for n in range(1, 6000, 2))
        return push(http2.connect(target), b"".join(requests))

    def flood_of_tiny_chunks(target):
        return push(_upload(target, "/echo", 0), http2.frame(http2.DATA, 1, b"x") * 50_000)


def _upload(target, path, frames, *headers):
    head = http2.request(1, target.prefix + path, *headers, method="POST", end=False)
    sock = http2.connect(target, head)
    http2.read_until(sock, http2.SETTINGS)
    # Its acknowledgement opens the larger window that the settings offer.
    sock.sendall(http2.SETTINGS_ACK)
    return push(sock, http2.frame(http2.DATA, 1, bytes(16 * KIB)), frames)


class WebSocket:
    def stall(target):
        return target.websocket("/flood")

    def reset(target):
        return reset(target.websocket("/tokens"))

    def reset_behind_unread_messages(target):
        message = frame(BINARY, 64 * KIB) + bytes(64 * KIB)
        return reset(push(target.websocket("/deaf"), message, 400))

    def half_sent(target):
        return push(target.websocket("/echo"), frame(BINARY, MIB) + bytes(MIB // 2))

    def half_sent_in_fragments(target):
        return push(target.websocket("/echo"), frame(BINARY, 1, fin=False) + b"x")

    def oversized(target):
        return push(target.websocket("/echo"), frame(BINARY, 2**40) + bytes(KIB))

    def flood(target):
        """Empty fragments of a message that never ends."""
        fragments = frame(BINARY, 0, fin=False) + frame(CONTINUATION, 0, fin=False) * 20_000
        return push(target.websocket("/echo"), fragments)

    def flood_of_pings(target):
        """It reads no pong."""
        return push(target.websocket("/flood"), (frame(PING, 125) + bytes(125)) * 1000, 20)


def _completion(target, body, length=None):
    sock = target.request("POST", "/v1/completions", f"content-length: {length or len(body)}")
    return push(sock, body, patience=5)


class Model:
    def stall(target):
        return _completion(target, b'{"prompt": "flood", "stream": true}')

    def reset(target):
        sock = _completion(target, b'{"prompt": "tokens", "stream": true}')
        read_head(sock)
        return reset(sock)

    def half_sent(target):
        return _completion(target, b'{"prompt": "' + b"x" * (MIB // 2), MIB)

    def oversized(target):
        sock = target.request("POST", "/v1/completions", "transfer-encoding: chunked")
        return push(sock, b"10000\r\n%s\r\n" % (b" " * 64 * KIB), 1100, patience=5)

    def flood(target):
        """A body of many empty things."""
        return _completion(target, b'{"prompt": "", "messages": [%s[]]}' % (b"[]," * 100_000))


def of(protocol):
    """A class's misbehaviours, by name."""
    return {name: act for name, act in vars(protocol).items() if not name.startswith("_")}
