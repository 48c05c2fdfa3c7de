"""`compress`, with real clients."""

import asyncio
import gzip
import json
import os
import zlib

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from gateway.proxy.compression import choose_coding, zstd
from tests.support.misbehaviour import push
from tests.unit.agent.replica import until
from tests.unit.rig import all_is_released, key, on_uvloop, stack

TEXT = os.urandom(300_000).hex().encode()
ON = {"apps": {"app": {"compress": True, "max_body": "8MiB"}}}
ENCODERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}


async def text(request):
    """The query gives its size, its status and its headers."""
    headers = {"content-type": "application/json", **request.query_params}
    size, status = int(headers.pop("size", len(TEXT))), int(headers.pop("status", 200))
    return Response(TEXT[:size], status, headers)


async def stream(request):
    async def produce():
        yield b"first\n"
        await asyncio.Event().wait()

    return StreamingResponse(produce(), media_type=request.query_params["type"])


async def endless(request):
    async def produce():
        while True:
            yield TEXT
            await asyncio.sleep(0)

    return StreamingResponse(produce(), media_type="text/plain")


async def check(request):
    body = await request.body()
    described = {"content-encoding", "content-length"} & set(request.headers)
    return JSONResponse({"copies": body.count(TEXT), "size": len(body), "headers": [*described]})


app = Starlette(
    routes=[
        Route(f"/{each.__name__}", each, methods=["GET", "POST"])
        for each in (text, stream, endless, check)
    ]
)


def client_of(served, http2=False):
    url = f"http://127.0.0.1:{served.target.port}/app"
    options = {"headers": {"accept-encoding": "gzip"}, "trust_env": False, "timeout": 30}
    return httpx.AsyncClient(base_url=url, http1=not http2, http2=http2, **options)


@pytest.mark.parametrize(
    ("header", "coding"),
    [
        (b"", None),
        (b"br", None),
        (b"gzip, deflate, br, zstd", b"zstd"),
        (b"GZip; q=0.9, zstd;q=0.5", b"gzip"),
        (b"gzip;q=0", None),
        (b"*", b"gzip"),
        (b"*, gzip;q=0", None),
        (b"identity, gzip;q=0.5", None),
        (b"gzip;q=nan", None),
    ],
)
def test_the_coding_follows_accept_encoding(header, coding):
    assert choose_coding(header) == coding


@pytest.mark.needs("curl")
@pytest.mark.parametrize("coding", ["gzip", "zstd"])
@pytest.mark.parametrize("version", ["--http1.1", "--http2-prior-knowledge"])
@on_uvloop
async def test_curl_decodes_an_answer(coding, version):
    async with stack(config=ON, app=app) as served:
        process = await asyncio.create_subprocess_exec(
            *("curl", "-sS", "--noproxy", "*", "--compressed", version),
            *(
                "-H",
                f"accept-encoding: {coding}",
                "-w",
                " %{size_download} %header{content-encoding}",
            ),
            f"http://127.0.0.1:{served.target.port}/app/text",
            stdout=asyncio.subprocess.PIPE,
        )
        body, size, used = (await process.communicate())[0].split()
        assert body == TEXT and int(size) < 0.7 * len(TEXT) and used == coding.encode()
        await all_is_released(served)


@pytest.mark.parametrize(
    ("engine", "via"), [("socketify", "link"), ("uvloop", "proxy"), ("asgi", "link")]
)
@on_uvloop
async def test_what_is_compressed_and_what_varies(engine, via):
    async with stack(engine, ON, via, app) as served, client_of(served) as client:
        for query, coding, vary in [
            ("", "gzip", "accept-encoding"),
            ("size=2000&content-type=application/problem%2Bjson", "gzip", "accept-encoding"),
            ("vary=origin", "gzip", "origin, accept-encoding"),
            ("vary=Accept-Encoding", "gzip", "Accept-Encoding"),
            ("size=100", None, "accept-encoding"),
            ("size=0&status=304", None, "accept-encoding"),
            ("content-type=image/png", None, None),
            ("content-encoding=other", "other", None),
            ("cache-control=no-transform", None, None),
            ("status=206", None, None),
        ]:
            response = await client.get(f"/text?{query}")
            headers = response.headers
            assert (headers.get("content-encoding"), headers.get("vary")) == (coding, vary), query
            assert response.content == TEXT[: int(response.url.params.get("size", len(TEXT)))]
        assert (await client.get('/text?etag="1"')).headers["etag"] == 'W/"1"'
        for response in (
            await client.get("/text", headers={"accept-encoding": "identity"}),
            await client.head("/text"),
        ):
            assert response.headers["vary"] == "accept-encoding"
            assert int(response.headers["content-length"]) == len(TEXT)


@on_uvloop
async def test_nothing_changes_without_the_setting():
    async with stack(app=app) as served, client_of(served) as client:
        assert {"vary", "content-encoding"}.isdisjoint((await client.get("/text")).headers)
        body, headers = gzip.compress(TEXT), {"content-encoding": "gzip"}
        assert (await client.post("/check", content=body, headers=headers)).json()["size"] == len(
            body
        )


@pytest.mark.parametrize(
    ("kind", "coding"), [("text/event-stream", None), ("application/x-ndjson", "gzip")]
)
@on_uvloop
async def test_a_stream_is_never_held_back(kind, coding):
    async with stack(config=ON, app=app) as served:
        async with client_of(served) as client, client.stream("GET", f"/stream?type={kind}") as got:
            assert got.headers.get("content-encoding") == coding
            assert await anext(got.aiter_lines()) == "first"
        await all_is_released(served)


@on_uvloop
async def test_an_answer_that_is_cut_short_does_not_look_whole():
    async with stack(config=ON, app=app) as served, client_of(served) as client:
        assert (await client.get("/text?size=2000&content-length=3000")).status_code == 500


@on_uvloop
async def test_a_client_that_does_not_read_stops_the_handler_and_is_dropped():
    limits = {"stall_timeout": 0.5, "response_buffer": "64KiB"}
    async with stack(config=ON | {"limits": limits}, app=app) as served:
        with served.target.request("GET", "/endless", "accept-encoding: zstd"):
            await until(lambda: served.replica.slots.load)
            while served.replica.slots.load:
                assert served.plane.buffers.response_bytes < 2**22
                await asyncio.sleep(0.01)
            await all_is_released(served)


@pytest.mark.parametrize(
    ("engine", "via", "http2"),
    [("socketify", "link", False), ("uvloop", "proxy", True), ("asgi", "link", False)],
)
@on_uvloop
async def test_a_request_is_decoded(engine, via, http2):
    async with stack(engine, ON, via, app) as served:
        async with client_of(served, http2) as client:

            async def post(coding, body):
                return await client.post(
                    "/check", content=body, headers={"content-encoding": coding}
                )

            for coding, encode in ENCODERS.items():
                seen = (await post(coding, encode(TEXT) * 3)).json()  # three members
                assert seen == {"copies": 3, "size": 3 * len(TEXT), "headers": []}
                for size in (0, 10, 2**16, 2**23):
                    assert (await post(coding, encode(bytes(size)))).json()["size"] == size
                assert (await post(coding, encode(bytes(2**23 + 1)))).status_code == 413
                for corrupt in (encode(b"hello")[:-2], encode(b"hello") + b"more", b"plain"):
                    assert (await post(coding, corrupt)).status_code == 400
            assert (await post("gzip", b"")).json()["size"] == 0
            for coding in ("br", "gzip, gzip"):
                assert (await post(coding, b"x")).status_code == 415
        await all_is_released(served)


async def post_in_halves(served, pause, http2=False):
    """The body is small enough to be awaited, and its first half alone fills the upstream."""
    body = gzip.compress(bytes(2**23))

    async def halves():
        yield body[: len(body) // 2]
        await asyncio.sleep(pause)
        yield body[len(body) // 2 :]

    headers = {"content-encoding": "gzip", "content-length": str(len(body))}
    async with client_of(served, http2) as client:
        return await client.post("/check", content=halves(), headers=headers)


@pytest.mark.parametrize("via", ["link", "proxy"])
@on_uvloop
async def test_a_small_request_that_decodes_to_a_large_one_may_come_in_pieces(via):
    async with stack(config=ON, app=app, via=via) as served:
        assert (await post_in_halves(served, 0.3)).json()["size"] == 2**23
        await all_is_released(served)


@pytest.mark.parametrize("http2", [False, True])
@on_uvloop
async def test_a_small_compressed_request_that_stalls_is_ended(http2):
    async with stack(config=ON | {"limits": {"stall_timeout": 1}}, app=app) as served:
        posting = asyncio.create_task(post_in_halves(served, 60, http2))
        await until(served.plane.recorder.open_requests)
        await until(lambda: not served.plane.recorder.open_requests())
        posting.cancel()
        await asyncio.wait([posting])
        await all_is_released(served)


@pytest.mark.parametrize("coding", ["gzip", "zstd"])
@on_uvloop
async def test_a_bomb_is_decoded_only_as_fast_as_the_handler_reads(coding):
    bomb = ENCODERS[coding](bytes(2**22)) * 256  # a gibibyte
    async with stack(config={"apps": {"app": {"compress": True}}}) as served:
        head = (f"content-encoding: {coding}", f"content-length: {len(bomb)}")
        sock = served.target.request("POST", "/deaf", *head)
        with await asyncio.to_thread(push, sock, bomb[: 2**16 + 1]):
            await until(lambda: served.replica.slots.load)
            await asyncio.sleep(0.3)
            assert served.replica.slots.load and served.plane.buffers.request_bytes < 2**23
        await all_is_released(served)


@on_uvloop
async def test_a_model_is_found_in_a_compressed_request_to_the_root():
    config = ON | {"keys": [key("k")], "models": [{"id": "m", "app": "app", "server": "Model"}]}
    async with stack(config=config) as served, client_of(served) as client:
        url = f"http://127.0.0.1:{served.target.port}/v1/completions"
        body = zstd.compress(json.dumps({"model": "m", "prompt": TEXT.decode()}).encode())
        client.headers.update({"content-encoding": "zstd", "content-type": "application/json"})
        assert (await client.post(url, content=body)).status_code == 401
        response = await client.post(url, content=body, headers={"authorization": "Bearer k"})
        assert response.headers["content-encoding"] == "gzip"
        assert response.json()["choices"][0]["text"] == TEXT.decode()
