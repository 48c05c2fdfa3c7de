"""Several chunks share a frame, and the client still gets them one by one."""

import pytest

from gateway.wire import frames
from tests.unit.agent.replica import on_a_loop, replica_of
from tests.unit.rig import Client
from tests.unit.transport.test_link_request_bodies import Rig

HEAD, FINISH, END = (200, ()), (0.1, 0.0, None), (0, False, None)


class Reader(Client):
    def __init__(self, after_chunk=lambda count: None):
        super().__init__()
        self.chunks, self._after_chunk = [], after_chunk

    def on_response_body(self, data, end_stream):
        super().on_response_body(data, end_stream)
        self.chunks.append(data)
        self._after_chunk(len(self.chunks))


def started(client):
    rig = Rig(client)
    rig.add_replica()
    rig.upstream.on_request_body(b"", True)
    rig.upstream.start()
    return rig.upstream


@pytest.mark.parametrize("count", [1, 2, 3, 256, 257, 1000])
@pytest.mark.parametrize("threaded", [False, True])
@on_a_loop
async def test_each_write_of_a_handler_reaches_the_client_as_one_chunk(count, threaded):
    written = [b"%d," % number for number in range(count)]

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for chunk in written:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async with replica_of(app, threaded=threaded) as replica:
        worker = await replica.connect()
        worker.open(1)
        await worker.response(1)
    client = Reader()
    upstream = started(client)
    for reply in worker.replies(1):
        assert len(reply.sizes or ()) < frames.CHUNKS_PER_REPLY
        upstream.on_reply(reply)
    assert list(filter(None, client.chunks)) == written
    assert client.ended.is_set() and client.failure is None
    if count > 1 and not threaded:
        assert len(worker.replies(1)) < count + 1


@pytest.mark.parametrize("last", [1, 2, 3])
@pytest.mark.parametrize("raises", [False, True])
def test_no_chunk_follows_a_cancel_or_an_error(last, raises):
    def after_chunk(count):
        if count == last and raises:
            raise RuntimeError
        if count == last:
            upstream.cancel()

    client, chunks = Reader(after_chunk), [b"a", b"bb", b"c", b"dd"]
    upstream = started(client)
    upstream.on_reply(frames.decode(frames.encode_reply(7, HEAD, chunks, FINISH, END)))
    assert client.chunks == chunks[:last]
    assert (client.failure is not None) == raises
