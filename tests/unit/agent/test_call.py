"""Calls of each kind, with user code on the system loop and on a thread of its own."""

import asyncio
import json
import threading

import pytest

from gateway.wire import messages
from gateway.wire.frames import PIECE, WINDOW, Cancel, Credit, Data, HttpDetails, ModelDetails
from tests.unit.agent.replica import echo, on_a_loop, replica_of, respond, turns, until
from tests.unit.chunks import USAGE, token

pytestmark = pytest.mark.parametrize("threaded", [False, True], ids=["one loop", "two loops"])


@on_a_loop
async def test_the_head_becomes_the_scope(threaded):
    scopes = []

    async def app(scope, receive, send):
        scopes.append(scope)

    shared = {"method": "PUT", "client": ("::1", 1), "server": ("a", 2), "scheme": "https"}
    shared |= {"root_path": "/a", "path": "/a/b c", "raw_path": b"/a/b%20c"}
    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1, headers=[(b"k", b"v")], query=b"q=1", version="1.0", **shared)
        await worker.response(1)
    renamed = {"headers": [(b"k", b"v")], "query_string": b"q=1", "http_version": "1.0"}
    assert scopes[0].items() >= (shared | renamed | {"type": "http"}).items()


@on_a_loop
async def test_bodies_larger_than_the_window_flow_on_credit(threaded):
    async with replica_of(echo, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1, more=True)
        pieces = [bytes([number]) * PIECE for number in range(5)]
        for piece in pieces:
            worker.send(Data(1, piece, True))
            assert await worker.take(Credit) == Credit(1, PIECE)
        worker.send(Data(1, b"", False))
        for allowed in (WINDOW, 2 * WINDOW):
            await until(lambda allowed=allowed: len(worker.body(1)) >= allowed)
            await turns()
            assert len(worker.body(1)) == allowed
            worker.send(Credit(1, WINDOW))
        assert (await worker.response(1)).body == b"".join(pieces)


@on_a_loop
async def test_a_cancelled_call_keeps_its_slot_until_the_handler_has_stopped(threaded):
    running, cancelled, may_stop = (threading.Event() for _ in range(3))

    async def app(scope, receive, send):
        running.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()
            await until(may_stop.is_set)

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1)
        await until(running.is_set)
        worker.send(Cancel(1, True))
        await until(cancelled.is_set)
        worker.send(Cancel(1, False), Cancel(1, True))  # must not interrupt the clean-up
        await turns()
        assert (replica.slots.load, len(replica.cancelled_children)) == (1, 1)
        may_stop.set()
        assert (await worker.response(1)).raised
        assert replica.slots.load == 0


@on_a_loop
async def test_a_call_that_is_cancelled_before_its_task_starts_runs_no_user_code(threaded):
    ran = []

    async def app(scope, receive, send):
        ran.append(scope)

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        delivered = threading.Event()
        if threaded:
            replica.agent.context.adapter.user_loop.call_soon_threadsafe(delivered.wait)
        worker.open(1)
        worker.send(Cancel(1, True))
        await until(lambda: replica.slots.load or worker.replies(1))
        delivered.set()
        assert (await worker.response(1)).raised
        assert ran == []


@on_a_loop
async def test_a_hang_up_tells_the_handler_and_lets_it_finish(threaded):
    async def app(scope, receive, send):
        await receive()
        await respond(send, (await receive())["type"].encode())

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1)
        worker.send(Cancel(1, False))
        response = await worker.response(1)
        assert (response.body, response.raised) == (b"http.disconnect", False)


@on_a_loop
async def test_work_after_the_response_keeps_the_slot_and_is_not_cancelled(threaded):
    done = threading.Event()

    async def app(scope, receive, send):
        await respond(send, b"early")
        await until(done.is_set)

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1)
        await until(lambda: any(reply.finish for reply in worker.replies(1)))
        worker.send(Cancel(1, True))
        (call,) = next(iter(replica.agent.peers)).calls.values()
        await until(lambda: call.client_left)
        assert replica.slots.load == 1
        done.set()
        assert not (await worker.response(1)).raised


@pytest.mark.parametrize("error", [ValueError, SystemExit])
@on_a_loop
async def test_an_error_in_mid_response_fails_only_its_own_call(threaded, error):
    async def app(scope, receive, send):
        await respond(send, b"part", more=scope["path"] == "/fails")
        if scope["path"] == "/fails":
            await respond(send, b"Internal Server Error")  # as Serve does
            raise error

    async with replica_of(app, threaded=threaded) as replica:
        replica.metrics.access_log = False
        worker = await replica.connect()
        worker.open(1, path="/fails")
        response = await worker.response(1)
        assert (response.body, response.finish, response.raised) == (b"part", None, True)
        worker.open(2, route="/fine")
        assert (await worker.response(2)).finish
        metrics = replica.metrics
        assert (metrics.logged, metrics.successes) == ([("1", error, "200")], ["/fine"])
        assert replica.cancelled_children == []


@on_a_loop
async def test_websocket_messages_may_be_cut_anywhere(threaded):
    async def app(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        while "text" in (message := await receive()):
            await send({"type": "websocket.send", "text": message["text"].upper()})

    data = messages.encode(messages.TEXT, "é!".encode()) + messages.encode_close(1001)
    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1, more=True, kind="websocket")
        for byte in data:
            worker.send(Data(1, bytes([byte]), True))
            await turns(5)
        response = await worker.response(1)
    assert response.status == 101
    expected = messages.encode(messages.TEXT, "É!".encode()) + messages.encode_close(1000)
    assert response.body == expected


class Model:
    async def chat(self, body):
        if body.get("stream"):
            yield token("a")
            yield USAGE
        else:
            yield {"kv_transfer_params": {"max_tokens": body["max_tokens"]}}


@on_a_loop
async def test_a_models_usage_is_logged_and_prefill_answers_with_its_handoff(threaded):
    async with replica_of(None, threaded=threaded, instance=Model()) as replica:
        worker = await replica.connect()
        details = ModelDetails("chat", "m")
        worker.open(1, b'{"stream": true}', kind="llm", details=details)
        response = await worker.response(1)
        first, done = response.body.removesuffix(b"\n\n").split(b"\n\n")
        assert (json.loads(first.removeprefix(b"data:")), done) == (token("a"), b"data: [DONE]")
        _, _, log_fields = response.finish
        assert log_fields == {"input_tokens": 120, "output_tokens": 34}
        worker.open(2, b'{"stream": true}', kind="llm", details=details._replace(leg="prefill"))
        assert json.loads((await worker.response(2)).body) == {"max_tokens": 1}


@on_a_loop
async def test_a_model_refuses_what_the_worker_could_not_check(threaded):
    async with replica_of(None, threaded=threaded, instance=Model()) as replica:
        worker = await replica.connect()
        worker.open(1, b'{"a": "\xff"}', kind="llm", details=ModelDetails("chat", "m"))
        assert (await worker.response(1)).status == 400
        worker.open(2, details=HttpDetails(may_lack_handler=True))
        response = await worker.response(2)
        assert (response.status, response.raised) == (404, False)
