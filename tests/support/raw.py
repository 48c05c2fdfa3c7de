"""HTTP over a bare socket, for requests that no client library would send."""

import contextlib
import http.client
import io
import json
import socket
import time
from dataclasses import dataclass


@dataclass
class Answer:
    status: int
    headers: list
    body: bytes

    def json(self):
        return json.loads(self.body)

    def header(self, name):
        return dict(self.headers).get(name)


class _KeptOpen(io.BufferedReader):
    def close(self):
        """http.client closes its reader after one response, with the next one's bytes in it."""


class Connection:
    def __init__(self, port, receive_buffer=None):
        self.sock = socket.socket()
        if receive_buffer:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.settimeout(60)
        self.sock.connect(("127.0.0.1", port))
        self._reader = _KeptOpen(socket.SocketIO(self.sock, "rb"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def makefile(self, _mode):
        return self._reader

    def send(self, data, piece=None):
        """With `piece`, that many bytes at a time, each in a packet of its own."""
        if piece is None:
            self.sock.sendall(data)
            return self
        # A server that has seen enough to refuse may close before the end.
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(data), piece):
                self.sock.sendall(data[start : start + piece])
                time.sleep(0.0005)
        return self

    def get(self, target, *lines):
        head = "\r\n".join([f"GET {target} HTTP/1.1", "host: x", *lines, "", ""])
        return self.send(head.encode())

    def post(self, target, body, length=None):
        head = f"POST {target} HTTP/1.1\r\nhost: x\r\ncontent-length: {length or len(body)}\r\n\r\n"
        return self.send(head.encode() + body)

    def begin(self, method="GET"):
        """The next response, with its body still to be read."""
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        return response

    def answer(self, method="GET"):
        response = self.begin(method)
        headers = [(name.lower(), value) for name, value in response.getheaders()]
        return Answer(response.status, headers, response.read())

    def line(self):
        return self._reader.readline()

    def is_closed_by_peer(self):
        """Waits for the next byte or the end."""
        try:
            return self._reader.read(1) == b""
        except ConnectionResetError:
            return True

    def close(self):
        self.sock.close()
