"""Writes to a client that is behind: whole, in order, and bounded."""

import asyncio
import contextlib
import threading

import pytest

from gateway.wire import messages
from gateway.wire.frames import WINDOW, Cancel, Credit, Data
from tests.unit.agent.replica import on_a_loop, replica_of, respond, until

pytestmark = pytest.mark.parametrize("threaded", [False, True], ids=["one loop", "two loops"])


def message(number, size=100_000):
    return {"type": "websocket.send", "bytes": bytes([number]) * size}


async def read_to_the_end(worker, step=70_001):
    """Gives credit in steps that no message's end falls on."""
    given = 0
    while not any(reply.end for reply in worker.replies(1)):
        if len(worker.body(1)) >= WINDOW + given:
            worker.send(Credit(1, step))
            given += step
        await asyncio.sleep(0.001)
    return worker.body(1)


async def received(worker):
    *sent, close = messages.MessageDecoder().feed(await read_to_the_end(worker))
    assert close[0] == messages.CLOSE
    return [payload for _, payload in sent]


@on_a_loop
async def test_a_send_that_times_out_sends_nothing_and_the_others_arrive_whole(threaded):
    sent, paused = [], threading.Event()

    async def app(scope, receive, send):
        await send({"type": "websocket.accept"})
        for number in range(20):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(send(message(number)), 0.02)
                sent.append(number)
        paused.set()
        await send(message(99))

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1, more=True, kind="websocket")
        await until(paused.is_set)
        assert 0 < len(sent) < 20
        assert await received(worker) == [message(n)["bytes"] for n in (*sent, 99)]


@on_a_loop
async def test_the_messages_of_many_tasks_arrive_whole_and_in_order(threaded):
    sent = [message(n, size) for n, size in enumerate([700_000, 1, 900_000, 0, 30_000] * 2)]

    async def app(scope, receive, send):
        await send({"type": "websocket.accept"})
        await asyncio.gather(*map(send, sent))

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1, more=True, kind="websocket")
        assert await received(worker) == [each["bytes"] for each in sent]


@on_a_loop
async def test_what_was_written_before_an_error_is_still_sent(threaded):
    async def app(scope, receive, send):
        await respond(send, bytes(2 * WINDOW), more=True)
        raise ValueError

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1)
        assert await read_to_the_end(worker, WINDOW) == bytes(2 * WINDOW)
        assert (await worker.response(1)).finish is None


@pytest.mark.parametrize("more", [False, True], ids=["complete", "incomplete"])
@on_a_loop
async def test_a_client_that_leaves_in_mid_write_frees_the_slot(threaded, more):
    async def app(scope, receive, send):
        await respond(send, bytes(2 * WINDOW), more)

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1)
        await until(lambda: len(worker.body(1)) == WINDOW)
        worker.send(Cancel(1, True))
        assert (await worker.response(1)).finish is None
        assert (replica.slots.load, replica.cancelled_children) == (0, [])


@on_a_loop
async def test_a_message_after_the_response_does_not_stop_the_handler(threaded):
    async def app(scope, receive, send):
        await respond(send, b"whole")
        await send({"type": "http.response.trailers", "headers": []})

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1)
        response = await worker.response(1)
        assert (response.body, response.raised) == (b"whole", False)


@on_a_loop
async def test_a_websockets_close_can_be_read_again(threaded):
    seen = []

    async def app(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        seen.extend([await receive(), await receive()])

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1, more=True, kind="websocket")
        worker.send(Data(1, messages.encode_close(4000, "bye"), False))
        await worker.response(1)
    assert seen == [{"type": "websocket.disconnect", "code": 4000, "reason": "bye"}] * 2


@on_a_loop
async def test_sends_to_a_closed_websocket_raise_only_if_they_go_on(threaded, monkeypatch):
    monkeypatch.setattr("gateway.agent.http_call._SEND_GRACE", 0.05)
    dropped = []

    async def app(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        await receive()
        while True:
            dropped.append(await send(message(1, 1)))

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1, more=True, kind="websocket")
        worker.send(Data(1, messages.encode_close(1000), False), Cancel(1, False))
        assert not (await worker.response(1)).raised
        assert dropped
