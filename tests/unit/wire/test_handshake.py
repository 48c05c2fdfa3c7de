"""The handshake, with somebody in the middle."""

import asyncio
import contextlib
import socket

import pytest
import uvloop

from gateway.base.certificates import new_identity
from gateway.wire import handshake
from tests.unit.agent.replica import on_a_loop, turns

KEY = handshake.link_key("token", "replica")
GREETING_SIZE, TLS_FLAG = 22, 5


async def send_through(middle, encrypted):
    """Sends a frame. Returns the bytes that `middle` read, once the listener has the frame."""
    arrived, overheard = asyncio.Queue(), bytearray()
    sock = socket.create_server(("127.0.0.1", 0))
    listener = handshake.Listener(
        sock,
        lambda: [KEY],
        lambda channel: channel.start(arrived.put_nowait, lambda: None),
        1000,
        new_identity() if encrypted else None,
    )

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(4096):
                overheard.extend(data)
                writer.write(data)

    async def relay(front):
        back = socket.create_connection(sock.getsockname())
        back.setblocking(False)
        greeting = await loop.sock_recv(back, GREETING_SIZE)
        greeting, as_server, as_client = middle(greeting)
        await loop.sock_sendall(front, greeting)
        inward = await asyncio.open_connection(
            sock=back, ssl=as_client, server_hostname="a" if as_client else None
        )
        reader = asyncio.StreamReader()
        transport, _ = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader), front, ssl=as_server
        )
        await asyncio.gather(copy(reader, inward[1]), copy(inward[0], transport))

    async def accept():
        await relay((await loop.sock_accept(door))[0])

    loop = asyncio.get_running_loop()
    with socket.create_server(("127.0.0.1", 0)) as door, contextlib.closing(listener):
        door.setblocking(False)
        relaying = asyncio.create_task(accept())
        try:
            channel = await handshake.dial(*door.getsockname(), [KEY], 1000, require_tls=False)
            channel.send("a private request")
            assert await asyncio.wait_for(arrived.get(), 30) == "a private request"
            channel.abort()
        finally:
            relaying.cancel()
    return overheard


def listens(greeting):
    return greeting, None, None


def strips_tls(greeting):
    return greeting[:TLS_FLAG] + b"\0" + greeting[TLS_FLAG + 1 :], None, handshake._client_context()


def swaps_the_certificate(greeting):
    return greeting, handshake._server_context(*new_identity()), handshake._client_context()


@pytest.mark.parametrize("loop", [asyncio, uvloop], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("encrypted", [False, True])
def test_only_a_plaintext_link_can_be_read(encrypted, loop):
    overheard = loop.run(send_through(listens, encrypted))
    assert (b"a private request" in overheard) != encrypted
    assert KEY not in overheard


@pytest.mark.parametrize("middle", [strips_tls, swaps_the_certificate])
def test_tampering_with_tls_fails_the_handshake(middle):
    with pytest.raises(handshake.HandshakeError):
        asyncio.run(send_through(middle, encrypted=True))


@on_a_loop
async def test_a_listener_closes_cleanly_just_as_a_peer_connects():
    sock = socket.create_server(("127.0.0.1", 0))
    listener = handshake.Listener(sock, lambda: [KEY], print, 1000, None)
    await turns()
    with socket.create_connection(sock.getsockname()):
        await asyncio.sleep(0)  # The loop has now seen the connection, and is about to accept it.
        listener.close()
        await turns()
    assert sock.fileno() == -1
