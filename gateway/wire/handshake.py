"""Opens a channel once both ends have proved that they hold the same key.

    server: magic, version, whether TLS follows, nonce
    (TLS handshake, if so)
    client: version, nonce, a proof for each of two keys (they differ while a token is rotated)
    server: a proof for the key that matched, or zeros

Every message has a fixed size, so nothing from a stranger is parsed. Proofs cover the server's
certificate. The certificate therefore needs no authority, and nobody in the middle can replace
it or strip the encryption.
"""

import asyncio
import contextlib
import hmac
import logging
import os
import socket
import ssl
import struct
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from .channel import Channel

logger = logging.getLogger(__name__)

# The protocol of gateways, bridges and agents. Ends with different numbers refuse each other.
VERSION = 2
_MAGIC = b"SGWY"
_GREETING = struct.Struct(">4sB?16s")
_ANSWER = struct.Struct(">B16s32s32s")
_DENIED = bytes(32)
_ACCEPT_TIMEOUT = 5.0
_MAX_HANDSHAKES = 256


class HandshakeError(ConnectionError):
    """The peer answered, but cannot be talked to. The text completes "the peer ..."."""


class VersionMismatch(HandshakeError):
    def __init__(self, theirs: int) -> None:
        super().__init__(f"speaks protocol version {theirs}, and this end version {VERSION}")


def link_key(secret: str, replica_id: str) -> bytes:
    """A key that opens one replica only, and does not reveal the secret to it."""
    return hmac.digest(secret.encode(), b"link " + replica_id.encode(), "sha256")


def bridge_key(secret: str) -> bytes:
    return hmac.digest(secret.encode(), b"bridge", "sha256")


async def open_greeted(host: str, port: int) -> tuple[socket.socket, bytes]:
    """A connection to a listener, and the greeting that came on it."""
    loop = asyncio.get_running_loop()
    family, _, _, _, address = (await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family))
        _tune(sock, probes=3)
        await loop.sock_connect(sock, address)
        greeting = await _receive_greeting(sock)
        on_failure.pop_all()
        return sock, greeting


async def dial(
    host: str, port: int, keys: Sequence[bytes], max_block: int, *, require_tls: bool
) -> Channel:
    loop = asyncio.get_running_loop()
    sock, greeting = await open_greeted(host, port)
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(sock)
        magic, version, encrypted, _ = _GREETING.unpack(greeting)
        if magic != _MAGIC:
            raise HandshakeError("does not speak the gateway's protocol")
        if version != VERSION:
            raise VersionMismatch(version)
        if require_tls and not encrypted:
            raise HandshakeError("does not offer TLS; start the bridge with --encrypt")

        transport, channel = await loop.create_connection(
            lambda: Channel(max_block),
            sock=sock,
            ssl=_client_context() if encrypted else None,
            server_hostname="gateway" if encrypted else None,
        )
        on_failure.pop_all()
        on_failure.callback(channel.abort)
        certificate = transport.get_extra_info("ssl_object").getpeercert(True) if encrypted else b""
        nonce = os.urandom(16)
        transcript = greeting + bytes([VERSION]) + nonce + certificate
        first, last = (_prove(key, b"client", transcript) for key in (keys[0], keys[-1]))
        transport.write(_ANSWER.pack(VERSION, nonce, first, last))
        proof = await channel.read_exactly(32)
        if not any(hmac.compare_digest(proof, _prove(key, b"server", transcript)) for key in keys):
            raise HandshakeError("has another token; give both ends the same GATEWAY_TOKEN")
        on_failure.pop_all()
        return channel


class Listener:
    """Accepts connections, and hands on those that authenticate."""

    def __init__(
        self,
        sock: socket.socket,
        keys: Callable[[], Iterable[bytes]],
        on_channel: Callable[[Channel], object],
        max_block: int,
        identity: tuple[str, str] | None,
    ) -> None:
        """`identity` is a certificate and its private key, in PEM. None means plaintext."""
        self._sock = sock
        self._keys = keys
        self._on_channel = on_channel
        self._max_block = max_block
        self._tls = _server_context(*identity) if identity else None
        self._certificate = ssl.PEM_cert_to_DER_cert(identity[0]) if identity else b""
        self._loop = asyncio.get_running_loop()
        self._handshakes: dict[asyncio.Task[None], None] = {}
        self._greeted: dict[bytes, tuple[socket.socket, Any]] = {}  # with its handshake's task
        self._logged_refusals = deque[str](maxlen=64)
        sock.setblocking(False)
        self._accepting = self._loop.create_task(self._accept_forever())

    def close(self) -> None:
        self._accepting.add_done_callback(lambda _: self._sock.close())
        for task in (self._accepting, *self._handshakes):
            task.cancel()

    def take_over(self, greeting: bytes) -> socket.socket | None:
        """Returns the unanswered connection that got this greeting, to be used for receipts."""
        if greeting not in self._greeted:
            return None
        sock, handshake = self._greeted.pop(greeting)
        handshake.cancel()
        try:
            return sock.dup()  # The handshake closes its own.
        except OSError:
            return None

    async def _accept_forever(self) -> None:
        while True:
            # asyncio's `sock_accept` raises in the loop if it is cancelled just as a peer connects.
            await _until_readable(self._sock)
            try:
                sock, peer = self._sock.accept()
            except BlockingIOError:
                continue
            except OSError as error:
                logger.warning("Could not accept a connection: %s", error)
                await asyncio.sleep(0.5)
                continue
            if len(self._handshakes) >= _MAX_HANDSHAKES:
                # Drop the oldest, so that idle connections cannot keep a real peer out.
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.cancel()
            task = self._loop.create_task(self._admit(sock, peer[0]))
            self._handshakes[task] = None
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))

    async def _admit(self, sock: socket.socket, peer: str) -> None:
        try:
            channel = await asyncio.wait_for(self._authenticate(sock), _ACCEPT_TIMEOUT)
        except HandshakeError as error:
            # A refused peer tries again several times a second.
            if (refusal := f"{peer}, which {error}") not in self._logged_refusals:
                self._logged_refusals.append(refusal)
                logger.warning("Dropped a connection from %s.", refusal)
        except (OSError, asyncio.TimeoutError) as error:
            # Port probes end like this.
            logger.debug("A handshake with %s broke off: %r", peer, error)
        else:
            self._on_channel(channel)

    async def _authenticate(self, sock: socket.socket) -> Channel:
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(sock)
            _tune(sock, probes=10)
            greeting = _GREETING.pack(_MAGIC, VERSION, self._tls is not None, os.urandom(16))
            self._greeted[greeting] = (sock, asyncio.current_task())
            on_failure.callback(self._greeted.pop, greeting, None)
            await self._loop.sock_sendall(sock, greeting)
            # A connection that is taken over must not have been given to a transport.
            await _until_readable(sock)
            self._greeted.pop(greeting, None)
            # Made first, because with TLS uvloop returns its own wrapper as the protocol.
            channel = Channel(self._max_block)
            await self._loop.connect_accepted_socket(lambda: channel, sock, ssl=self._tls)
            transport = channel.transport
            on_failure.pop_all()
            on_failure.callback(channel.close)
            version, nonce, *proofs = _ANSWER.unpack(await channel.read_exactly(_ANSWER.size))
            if version != VERSION:
                raise VersionMismatch(version)
            transcript = greeting + bytes([version]) + nonce + self._certificate
            for key in self._keys():
                expected = _prove(key, b"client", transcript)
                if any(hmac.compare_digest(expected, proof) for proof in proofs):
                    channel.key = key
                    transport.write(_prove(key, b"server", transcript))
                    on_failure.pop_all()
                    return channel
            transport.write(_DENIED)
            raise HandshakeError("failed authentication")


async def _until_readable(sock: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock)


async def _receive_greeting(sock: socket.socket) -> bytes:
    greeting = b""
    while len(greeting) < _GREETING.size:
        data = await asyncio.get_running_loop().sock_recv(sock, _GREETING.size - len(greeting))
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        greeting += data
    return greeting


def _prove(key: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(key, role + transcript, "sha256")


def _tune(sock: socket.socket, probes: int) -> None:
    """The kernel answers keep-alive probes even while a handler blocks the peer's loop."""
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 1), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", probes)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@cache
def _client_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # The proofs vouch for the certificate.
    return context


def _server_context(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(certificate + key)
        file.flush()
        context.load_cert_chain(file.name)
    return context
