import asyncio
import socket

import pytest

from gateway.wire.channel import Channel, FrameTooLarge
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
