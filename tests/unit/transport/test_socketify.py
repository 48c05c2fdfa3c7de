import asyncio
import os
import socket

import pytest

from gateway.transport.engines.socketify import SocketifyEngine
from tests.unit.agent.replica import until
from tests.unit.rig import on_uvloop


class Writer(asyncio.Protocol):
    """Writes small pieces for as long as the engine lets it, also from `resume_writing`."""

    def __init__(self, data):
        self.data, self.paused, self.pauses, self.lost = data, False, 0, False

    def connection_made(self, transport):
        self.transport = transport
        self.resume_writing()

    def pause_writing(self):
        self.paused = True
        self.pauses += 1

    def resume_writing(self):
        self.paused = False
        while self.data and not self.paused:
            piece, self.data = self.data[:10_007], self.data[10_007:]
            self.transport.write(piece)

    def connection_lost(self, exc):
        self.lost = True


def attach(sock, protocol):
    try:
        engine = SocketifyEngine()
    except OSError as error:
        pytest.skip(f"socketify does not load: {error}")
    sock.setblocking(False)
    engine.attach(sock, protocol)


def connected_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        served = listener.accept()[0]
    served.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    client.settimeout(30)
    return served, client


@on_uvloop
async def test_small_writes_that_the_kernel_cuts_short_arrive_whole():
    data = os.urandom(2**19)
    (served, client), writer = connected_pair(), Writer(data)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * 1024)
    client.setblocking(False)
    with client:
        attach(served, writer)
        received = b""
        # On the writer's own loop: a thread could read so fast that the kernel never fills.
        while len(received) < len(data):
            piece = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(client, 2**16), 30)
            assert piece
            received += piece
    assert received == data
    assert writer.pauses > 1
    await until(lambda: writer.lost)


@on_uvloop
async def test_a_small_write_to_a_client_that_has_gone_ends_the_connection():
    (served, client), writer = connected_pair(), Writer(bytes(50_000))
    client.close()
    attach(served, writer)
    await until(lambda: writer.lost)
