"""The HTTP state machine, with a list for a socket and an echo for a cluster."""

import asyncio
import re
from types import SimpleNamespace

import httptools
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.schema import Limits
from gateway.transport.buffers import ParseQueue, WriteBatch, WriteBuffer
from gateway.transport.http1.connection import HttpConnection
from gateway.transport.http1.parser import RequestParser
from gateway.transport.memory import BufferAccount
from tests.unit.splits import splits


class Wire(asyncio.Transport):
    def __init__(self):
        self.written, self.closed, self.ended = b"", False, False

    def write(self, data):
        assert not self.ended
        self.written += data

    def get_write_buffer_size(self):
        return 0

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = self.ended = True

    def write_eof(self):
        self.ended = True

    def can_write_eof(self):
        return True

    def pause_reading(self): ...

    def resume_reading(self): ...


class Echo:
    """Answers with the path and the body, on a later turn."""

    def __init__(self, request, client):
        self.client, self.answer = client, request.raw_path + b"="
        self.started = self.complete = False

    def on_request_body(self, data, end_stream):
        assert not self.complete
        self.answer += data
        self.complete = end_stream
        self._answer_if_ready()

    def start(self):
        assert not self.started
        self.started = True
        self._answer_if_ready()

    def fail(self, failure):
        self.client.on_response_head(failure.http_status, (), failure.message.encode(), True)

    def _answer_if_ready(self):
        if self.started and self.complete:
            asyncio.get_running_loop().call_soon(
                self.client.on_response_head, 200, (), self.answer, True
            )


def serve(pieces):
    """The statuses and bodies that a client gets, and whether the connection ended."""

    async def run():
        server = SimpleNamespace(
            handler=Echo,
            buffers=BufferAccount(Limits()),
            writes=WriteBatch(lambda: 2),
            parse_queue=ParseQueue(),
            on_refusal=lambda failure: None,
            common_lines=b"",
            draining=False,
        )
        connection = HttpConnection(server, -1, "http", ("client", 1), ("server", 2))
        connection.connection_made(wire)
        for piece in [*pieces, *[b""] * 10]:
            if piece and not wire.closed:
                connection.data_received(piece)
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    wire, answers = Wire(), []
    asyncio.run(run())
    rest = wire.written
    while rest:
        head, _, rest = rest.partition(b"\r\n\r\n")
        length = int(re.search(rb"content-length: (\d+)", head)[1])
        answers.append((int(head[9:12]), rest[:length]))
        rest = rest[length:]
    return answers, wire.ended


@st.composite
def requests(draw):
    """A request's bytes, and the answer that it should get."""
    path = b"/" + draw(st.text("abc%/", max_size=5)).encode()
    chunks = draw(st.lists(st.binary(min_size=1, max_size=20), max_size=3))
    body = b"".join(chunks)
    offer = draw(st.sampled_from([b"", b"a_b: c\r\n", b"connection: upgrade\r\nupgrade: h2c\r\n"]))
    if draw(st.booleans()):
        framed = b"".join(b"%x;x=y\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
        rest = b"transfer-encoding: chunked\r\n\r\n%s0\r\nlate: 1\r\n\r\n" % framed
    else:
        rest = b"content-length: %d\r\n\r\n%s" % (len(body), body)
    return b"POST %s HTTP/1.1\r\n%s%s" % (path, offer, rest), (200, path + b"=" + body)


@given(st.lists(requests(), min_size=1, max_size=4), st.data())
def test_pipelined_requests_get_their_own_answers_under_any_split(pipeline, data):
    pieces = data.draw(splits(b"".join(request for request, _ in pipeline)))
    assert serve(pieces) == ([answer for _, answer in pipeline], False)


@given(st.lists(requests(), min_size=1, max_size=3), st.data())
def test_damage_has_the_same_outcome_under_any_split(pipeline, data):
    damaged = bytearray(b"".join(request for request, _ in pipeline))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.sampled_from(b"\0\n :gx9"))
    answers, ended = serve([bytes(damaged)])
    assert serve(data.draw(splits(bytes(damaged)))) == (answers, ended)
    assert all(status == 200 for status, _ in answers[:-1])
    assert ended or all(status == 200 for status, _ in answers)


def test_a_long_pipeline_of_declined_upgrades_does_not_recurse():
    parser = RequestParser(Limits(), "http", ("client", 1), ("server", 2))
    parser.feed(b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n" * 1000)
    assert (len(parser.requests), parser.failure) == (1000, None)


@given(st.sampled_from(["", "http://host"]), st.text("a/?#%:@=;", max_size=8))
def test_a_target_splits_as_httptools_would_split_it(origin, rest):
    target = f"{origin}/{rest}".encode()
    parser = RequestParser(Limits(), "http", ("client", 1), ("server", 2))
    parser.feed(b"GET %s HTTP/1.1\r\n\r\n" % target)
    request, url = parser.requests[0].request, httptools.parse_url(target)
    assert (request.raw_path, request.query) == (url.path, url.query or b"")


@pytest.mark.parametrize("space", b"\n\x0b\x0c\r")
def test_only_spaces_and_tabs_are_cut_from_the_end_of_a_value(space):
    parser = RequestParser(Limits(), "http", ("client", 1), ("server", 2))
    parser.feed(b"GET / HTTP/1.1\r\na: b\x85\xa0 \t\r\n\r\n")
    parser.feed(b"GET / HTTP/1.1\r\na: b%c\r\n\r\n" % space)
    assert [parsed.request.headers for parsed in parser.requests] == [[(b"a", b"b\x85\xa0")]]
    assert parser.failure is not None


@pytest.mark.parametrize("hosts", [b"host: a/", b"host: a\r\nhost: a"])
def test_a_good_host_does_not_vouch_for_the_next_request(hosts):
    first, second = (b"GET /a HTTP/1.1\r\n%s\r\n\r\n" % lines for lines in (b"host: a", hosts))
    assert [status for status, _ in serve([first, second])[0]] == [200, 400]


def with_outlet(open_requests, steps):
    """What has been written straight after `steps`, and after the loop's turn."""

    async def run():
        wire = Wire()
        steps(WriteBuffer(wire, -1, BufferAccount(Limits()), WriteBatch(lambda: open_requests)))
        at_once = wire.written
        await asyncio.sleep(0)
        return at_once, wire.written

    return asyncio.run(run())


def test_only_small_writes_in_company_wait_for_the_end_of_the_turn():
    large = bytes(100_000)
    assert with_outlet(1, lambda outlet: outlet.write(b"a")) == (b"a", b"a")
    assert with_outlet(2, lambda outlet: outlet.write(b"a")) == (b"", b"a")
    written = with_outlet(2, lambda outlet: [outlet.write(data) for data in (b"a", large, b"z")])
    assert written == (b"a" + large, b"a" + large + b"z")


@pytest.mark.parametrize("end", [WriteBuffer.close, WriteBuffer.write_eof])
def test_what_waits_is_written_before_the_connection_ends(end):
    assert with_outlet(2, lambda outlet: (outlet.write(b"a"), end(outlet))) == (b"a", b"a")
