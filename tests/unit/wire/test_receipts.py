"""What a dead replica never started goes elsewhere, and nothing runs twice.

The replica that dies is a process of its own, so that its kernel closes the sockets.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys

import pytest
import uvloop

from gateway.agent.peer import Peer
from gateway.base.errors import REPLICA_LOST
from gateway.routing.replica import Endpoint
from gateway.wire.frames import WINDOW
from gateway.wire.receipts import ReceiptReader, ReceiptWriter
from tests.unit.agent.replica import on_a_loop, read_body, replica_of, respond, until
from tests.unit.wire.test_link import World

CLOSE_WAIT = b"\x08"  # Linux's state for a connection that the peer has closed


async def serve_until_killed():
    async def app(scope, receive, send):
        print(int(scope["query_string"]), flush=True)
        body = await read_body(receive)
        if body == b"exit":
            os._exit(1)
        if body == b"hold":
            await asyncio.Event().wait()
        await respond(send, body)

    async with replica_of(app, 8, threaded=True, name="doomed") as replica:
        print(replica.agent.port, flush=True)
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def doomed_replica(world):
    """It is the first worker's only replica. It prints the number of each request that starts."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, stdout=asyncio.subprocess.PIPE
    )
    try:
        port = int(await process.stdout.readline())
        world.workers[0].pool.put_replica("doomed", Endpoint("127.0.0.1", port, 8))
        world.send(world.workers[0], "POST", b"hold")
        assert await process.stdout.readline() == b"0\n"
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def freeze(process):
    process.send_signal(signal.SIGSTOP)
    await asyncio.to_thread(os.waitid, os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)


@on_a_loop
async def test_what_a_frozen_replica_never_read_goes_elsewhere_when_it_is_killed():
    async with World(0) as world, doomed_replica(world) as doomed:
        await freeze(doomed)
        bodies = [b"", b"small", bytes(100_000), bytes(WINDOW + 10)]
        unread = [world.send(world.workers[0], "POST", body) for body in bodies]
        await world.add_replica()
        doomed.kill()
        await world.drain()
    assert (world.clients[0].endings, world.clients[0].runs) == ([REPLICA_LOST], 0)
    assert [(c.endings, c.runs, c.received) for c in unread] == [
        (["answered"], 1, body) for body in bodies
    ]


@on_a_loop
async def test_a_request_that_ends_its_replica_at_once_is_not_sent_again():
    async with World(0) as world, doomed_replica(world) as doomed:
        fatal = world.send(world.workers[0], "DELETE", b"exit")
        await world.add_replica()
        await world.drain()
        assert await doomed.stdout.read() == b"1\n"
    assert (fatal.endings, fatal.runs) == ([REPLICA_LOST], 0)


@on_a_loop
async def test_receipts_that_end_while_the_replica_lives_prove_nothing(monkeypatch):
    """As when a proxy in between closes both connections, and drops the last receipt."""
    async with World(0) as world:
        replica = await world.add_replica()
        monkeypatch.setattr(Peer, "write_receipt", lambda *_: None)
        post = world.send(world.workers[0], "POST")
        await until(lambda: post.runs)
        replica.drop_links()
        await world.drain()
    assert (post.endings, post.runs) == ([REPLICA_LOST], 1)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(None, 7), ("end seen first", 7), ("full", None), ("early end", None)],
)
@on_a_loop
async def test_only_complete_receipts_are_believed(fault, expected):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        ours, theirs = socket.create_connection(address), listener.accept()[0]
    ours.setblocking(False)
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    reader, writer = ReceiptReader(ours), ReceiptWriter(theirs)
    for stream in range(200_000 if fault == "full" else 8):
        writer.write(stream)
    writer.close()
    if fault == "end seen first":
        await until(lambda: ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == CLOSE_WAIT)
        reader.drain()
    if fault == "early end":
        await until(lambda: reader.drain() or ours.fileno() < 0)
    with contextlib.closing(reader):
        assert await reader.last_started(*address) == expected


if __name__ == "__main__":
    uvloop.run(serve_until_killed())
