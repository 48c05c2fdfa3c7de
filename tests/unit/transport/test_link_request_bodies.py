"""A small whole body goes round the send buffer, and nobody can tell."""

from types import SimpleNamespace

import msgpack
import pytest

from gateway.base.request import HTTP, Request
from gateway.config.schema import Limits
from gateway.routing.pool import Pool
from gateway.routing.replica import Endpoint, RoutingContext
from gateway.transport.link_request import UpstreamContext, UpstreamRequest
from gateway.transport.memory import BufferAccount
from gateway.wire import frames
from tests.unit.agent.replica import on_a_loop
from tests.unit.rig import Client, Plane

sizes = pytest.mark.parametrize("size", [0, 1, 4096, 4097])


class Rig:
    """Also the link, and its channel."""

    def __init__(self, client=None):
        self.pool = Pool("app", "Model", RoutingContext(float, float), set())
        self.buffers = BufferAccount(Limits())
        upstreams = UpstreamContext(
            SimpleNamespace(to=lambda *_: self), self.buffers, lambda: 0, lambda *_: None
        )
        self.request = Request(
            HTTP, "GET", b"/%61", b"q", [(b"a", b"b")], "1.1", "http", ("client", 1), ("server", 2)
        )
        self.upstream = UpstreamRequest(upstreams, self.pool, self.request, client or Client())
        self.sent = []

    def add_replica(self):
        self.pool.put_replica("replica", Endpoint("", 0, 1))

    def open(self, stream, granted):
        stream.on_open(self, 7, granted)

    def add(self, frame):
        self.sent.append(frames.decode(frame))

    send = add

    def send_data(self, stream, data, more):
        self.sent.append(frames.Data(stream, data, more))

    def flush(self): ...

    def bodies(self):
        return [(frame.data, frame.more) for frame in self.sent]


@sizes
@pytest.mark.parametrize("mishap", [UpstreamRequest.on_refused, UpstreamRequest.on_lost])
def test_a_body_is_sent_again_whole_and_only_for_a_new_stream(size, mishap):
    rig = Rig()
    rig.add_replica()
    rig.upstream.on_request_body(bytes(size), True)
    rig.upstream.start()
    mishap(rig.upstream)
    rig.upstream.on_credit(size)
    assert rig.bodies() == [(bytes(size), False)] * 2
    assert rig.buffers.request_bytes == 0


@sizes
@pytest.mark.parametrize("end", [UpstreamRequest.cancel, lambda upstream: upstream.shed(None)])
def test_a_queued_body_counts_until_its_request_ends(size, end):
    rig = Rig()
    rig.upstream.on_request_body(bytes(size), True)
    rig.upstream.start()
    assert rig.buffers.queued_bytes == size
    end(rig.upstream)
    assert rig.buffers.request_bytes == 0


def test_a_small_last_piece_is_not_taken_for_the_whole_body():
    rig = Rig()
    rig.add_replica()
    rig.upstream.on_request_body(b"a", False)
    rig.upstream.on_request_body(b"b", True)
    rig.upstream.start()
    assert rig.bodies() == [(b"ab", False)]


def test_a_small_body_may_come_after_the_start():
    rig = Rig()
    rig.add_replica()
    rig.upstream.start()
    rig.upstream.on_request_body(b"a", True)
    assert rig.bodies() == [(b"", True), (b"a", False)]


def test_the_first_frame_has_the_declared_fields():
    rig = Rig()
    rig.add_replica()
    request = rig.request
    request.id, request.model_id, request.session_id = "id", "model", "session"
    request.prefix, request.path, request.info.route = "/p", "/a", "/r"
    request.details = frames.HttpDetails(True)
    rig.upstream.on_request_body(b"body", True)
    rig.upstream.start()
    head = frames.RequestHead(
        method="GET",
        route="/r",
        request_id="id",
        model_id="model",
        session_id="session",
        headers=[(b"a", b"b")],
        client=("client", 1),
        server=("server", 2),
        version="1.1",
        scheme="http",
        root_path="/p",
        path="/a",
        raw_path=b"/%61",
        query=b"q",
        details=(True,),
    )
    assert rig.sent == [
        frames.Open(stream=7, granted=False, kind=HTTP, head=head, data=b"body", more=False)
    ]


@on_a_loop
async def test_a_workers_encoder_writes_what_msgpack_would():
    pack = Plane().links.pack
    numbers = [2**bits - less for bits in (0, 7, 8, 16, 32, 63) for less in (0, 1)]
    texts = ["é" * size for size in (0, 15, 16, 128, 2**15)]
    pieces = [b"", bytes(256), bytes(2**16), memoryview(b"abc")[1:]]
    frame = (*numbers, texts, pieces, {"a": [None, True, 0.1, -1]}, frames.Credit(1, 2))
    assert pack(frame) == msgpack.packb(frame)
    with pytest.raises(ValueError):
        pack("\ud800")
