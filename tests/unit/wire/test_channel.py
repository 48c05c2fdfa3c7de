import asyncio
import os
import socket
import tracemalloc

import pytest
import uvloop

from gateway.base.certificates import new_identity
from gateway.wire import handshake
from gateway.wire.channel import Channel, FrameTooLarge
from gateway.wire.frames import Attachment, encode
from tests.unit.agent.replica import on_a_loop, until


@on_a_loop
async def test_a_frame_that_cannot_travel_fails_its_sender_and_not_the_connection():
    loop, received = asyncio.get_running_loop(), []
    ours, theirs = [
        (await loop.create_connection(lambda: Channel(1000), sock=sock))[1]
        for sock in socket.socketpair()
    ]
    theirs.start(received.append, lambda: None)
    ours.send(bytes(900))
    with pytest.raises(FrameTooLarge):
        ours.send(bytes(1000))
    with pytest.raises(ValueError):
        ours.send("\ud800")
    ours.send(bytes(992))
    ours.send(bytes(901))
    await until(lambda: len(received) == 3)
    assert [len(frame) for frame in received] == [900, 992, 901]
    ours.close()
    await until(lambda: theirs.closed)


async def attach_all(sent, encrypted):
    """Returns the frames that arrive, and the most memory that was allocated meanwhile."""
    received, key = [], handshake.link_key("token", "replica")

    def accept(channel):
        channel.allow_attachments()
        channel.start(received.append, lambda: None)

    sock = socket.create_server(("127.0.0.1", 0))
    identity = new_identity() if encrypted else None
    listener = handshake.Listener(sock, lambda: [key], accept, 1000, identity)
    channel = await handshake.dial(*sock.getsockname(), [key], 1000, require_tls=encrypted)
    channel.send_data(1, b"before", False)
    for data in sent:
        channel.attach(7, data)
    channel.send_data(1, b"after", False)
    tracemalloc.start()
    try:
        await until(lambda: len(received) == len(sent) + 2)
        return received, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        channel.close()
        listener.close()


@pytest.mark.parametrize("loop", [asyncio, uvloop], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("encrypted", [False, True])
def test_attachments_arrive_whole_and_in_order(loop, encrypted):
    sent = [os.urandom(size) for size in (1, 70_000, 3_000_000, 2)]
    (before, *attached, after), _ = loop.run(attach_all(sent, encrypted))
    assert (before[2], after[2]) == (b"before", b"after")
    assert attached == [encode(Attachment(7, data)) for data in sent]


def test_an_attachment_is_never_in_memory_twice():
    _, peak = uvloop.run(attach_all([bytes(8_000_000)], encrypted=False))
    assert 8_000_000 < peak < 9_000_000
