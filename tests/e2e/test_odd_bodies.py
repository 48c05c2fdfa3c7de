"""A response whose body is no `bytes`, or does not fit its length, ends as on Serve's proxy."""

import asyncio
import http.client
from urllib.parse import urlsplit

import pytest
from starlette.responses import Response

from tests.apps.probe import deployment
from tests.support.raw import Connection


class _Pieces(Response):
    """Sends each of `?pieces=a,b` as a `?type=`, under a `?length=`, with a `?pause=` before it."""

    def __init__(self, query):
        self.query = dict(query)

    async def __call__(self, scope, receive, send):
        query = self.query
        kind = {"bytearray": bytearray, "memoryview": memoryview}.get(query.get("type"), bytes)
        headers = [(b"content-length", query["length"].encode())] if "length" in query else []
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        pieces = query["pieces"].encode().split(b",")
        for number, piece in enumerate(pieces, 1):
            if "pause" in query:
                await asyncio.sleep(float(query["pause"]))
            more = number < len(pieces)
            await send({"type": "http.response.body", "body": kind(piece), "more_body": more})


def _respond(request):
    return _Pieces(request.query_params)


@pytest.fixture(scope="module")
def ports(cluster, gateway, deploy, start_module_gateway):
    deploy(pieces=lambda: deployment(_respond).bind())
    fallback = start_module_gateway(config={"apps": {"*": {"via": "proxy"}}})
    fallback.wait_for_route("/pieces?pieces=a")
    return {
        "serve": urlsplit(cluster.proxy_url).port,
        "link": gateway.port,
        "fallback": fallback.port,
    }


def _outcome(port, query):
    with Connection(port) as connection:
        response = connection.get(f"/pieces?{query}").begin()
        try:
            return response.status, response.read(), "complete"
        except http.client.IncompleteRead as error:
            return response.status, error.partial, "cut off"


@pytest.mark.parametrize("pause", ["", "&pause=0.02"], ids=["at once", "in steps"])
@pytest.mark.parametrize(
    ("query", "body", "ending"),
    [
        ("pieces=ab,cd&type=bytearray", b"abcd", "complete"),
        ("pieces=ab,cd&length=9", b"abcd", "cut off"),
        ("pieces=ab,cd,&length=9", b"abcd", "cut off"),
        ("pieces=ab&length=9", b"ab", "cut off"),
        ("pieces=&length=9", b"", "cut off"),
        ("pieces=ab,cd&length=3", b"ab", "cut off"),
        ("pieces=ab,cd&length=2", b"ab", "complete"),
        ("pieces=ab&length=1", b"", "cut off"),
        ("pieces=ab&length=0", b"", "complete"),
    ],
)
def test_odd_bodies_end_as_through_serves_proxy(ports, query, pause, body, ending):
    outcomes = {way: _outcome(port, query + pause) for way, port in ports.items()}
    assert outcomes == dict.fromkeys(ports, (200, body, ending))


@pytest.mark.parametrize("query", ["pieces=ab&length=2", "pieces=ab,cd&pause=0.02"])
def test_a_memoryview_fails_as_through_serves_proxy(ports, query):
    """Which of the two failures it is depends, in Serve too, on whether the head has left."""
    for way, port in ports.items():
        outcome = _outcome(port, f"{query}&type=memoryview")
        assert outcome in [(500, b"Internal Server Error", "complete"), (200, b"", "cut off")], way
