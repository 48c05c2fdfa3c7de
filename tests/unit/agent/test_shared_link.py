"""What goes wrong with one stream leaves the link's other streams alone."""

import pytest

from gateway.wire.frames import Data, Grant
from tests.unit.agent.replica import echo, on_a_loop, read_body, replica_of, respond, until


@pytest.mark.parametrize("kind", ["smtp", "handle"])
@on_a_loop
async def test_a_kind_of_call_that_a_gateway_may_not_open_fails_alone(kind):
    async with replica_of(echo, 2) as replica:
        worker = await replica.connect()
        worker.open(1, b"still ", more=True)
        worker.open(2, b"body", more=True, kind=kind)
        worker.send(Data(2, b"more", False))
        failed = await worker.response(2)
        assert (failed.raised, failed.status, failed.finish) == (True, None, None)
        worker.send(Data(1, b"served", False))
        assert (await worker.response(1)).body == b"still served"
        assert (replica.slots.load, replica.metrics.ongoing) == (0, 0)


@on_a_loop
async def test_an_unknown_kind_of_call_gives_its_grant_back():
    async with replica_of(echo, 1) as replica:
        worker = await replica.connect()
        worker.open(1, more=True)
        worker.open(2)
        worker.send(Data(1, b"", False))
        await worker.take(Grant)
        worker.open(3, granted=True, kind="smtp")
        assert (await worker.response(3)).raised
        assert replica.slots.load == 0


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("threaded", [False, True])
@on_a_loop
async def test_an_oversized_response_head_fails_alone(streams, threaded):
    async def app(scope, receive, send):
        if body := await read_body(receive):
            return await respond(send, body)
        headers = [(b"x-large", bytes(4_300_000))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while streams:
            await send({"type": "http.response.body", "body": bytes(9000), "more_body": True})
        await send({"type": "http.response.body", "body": b"lost"})

    async with replica_of(app, 2, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1, b"still ", more=True)
        worker.open(2)
        failed = await worker.response(2)
        assert (failed.raised, failed.status, failed.body) == (True, None, b"")
        worker.send(Data(1, b"served", False))
        assert (await worker.response(1)).body == b"still served"
        await until(lambda: (replica.slots.load, replica.metrics.ongoing) == (0, 0))


@on_a_loop
async def test_a_call_that_cannot_be_recorded_spares_those_that_end_with_it():
    async with replica_of(echo, 3) as replica:
        record_end = replica.metrics.record_end

        def fail_once(*arguments):
            replica.metrics.record_end = record_end
            record_end(*arguments)
            raise RuntimeError("a filter of the application's log")

        replica.metrics.record_end = fail_once
        worker = await replica.connect()
        for stream in (1, 2, 3):
            worker.open(stream, b"served")
        for stream in (1, 2, 3):
            assert (await worker.response(stream)).body == b"served"
        assert (len(replica.metrics.logged), replica.metrics.ongoing) == (3, 0)


@on_a_loop
async def test_a_job_that_raises_spares_the_rest_of_its_batch():
    async with replica_of(echo, 1) as replica:
        done = []
        replica.agent.on_user_loop(int, "no number")
        replica.agent.on_user_loop(done.append, True)
        await until(lambda: done)
