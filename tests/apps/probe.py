"""One deployment that can be asked to do most things a handler does, and reports what it saw."""

import asyncio
import hashlib
import os
import time
from collections import Counter

import grpc
from ray import serve
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.apps.echo_pb2 import Note


def deployment(cls, **options):
    """Test replicas reserve no CPU, log no requests and stop quickly."""
    defaults = {
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
        "graceful_shutdown_wait_loop_s": 0.2,
        "max_ongoing_requests": 1000,
    }
    return serve.deployment(**defaults | options)(cls)


def probe(version="", **options):
    """For `Cluster.deploy`."""
    return lambda: deployment(Probe, **options).bind(version)


class Probe:
    """HTTP: the path's last segment picks a `do_` method; any other describes the request.

    `?sleep=S` waits first, `?block=S` blocks the loop, and `?tag=T` has the request counted under
    "T started", then "T finished" or "T cancelled", for `.../counts`.
    """

    def __init__(self, version):
        self.version = version
        self.counts = Counter()
        self.running = 0
        self.order = []
        self.gates = {}

    async def __call__(self, request):
        query = request.query_params
        action = getattr(self, "do_" + request.url.path.rpartition("/")[2], self.describe)
        if action == self.do_counts:
            return await action(request)
        return await self._counted(query.get("tag", ""), self._serve(request, action))

    async def _serve(self, request, action):
        query = request.query_params
        if "sleep" in query:
            await asyncio.sleep(float(query["sleep"]))
        if "block" in query:
            time.sleep(float(query["block"]))
        if "gate" in query:
            await self.gates.setdefault(query["gate"], asyncio.Event()).wait()
        return await action(request)

    async def _counted(self, tag, work):
        self.counts[f"{tag} started"] += 1
        self.running += 1
        self.counts["most at once"] = max(self.counts["most at once"], self.running)
        if tag:
            self.order.append(tag)
        try:
            result = await work
        except asyncio.CancelledError:
            self.counts[f"{tag} cancelled"] += 1
            raise
        finally:
            self.running -= 1
        self.counts[f"{tag} finished"] += 1
        return result

    def identity(self):
        context = serve.get_replica_context()
        return {
            "app": context.app_name,
            "replica": context.replica_id.unique_id,
            "pid": os.getpid(),
            "version": self.version,
        }

    async def describe(self, request):
        digest, size = hashlib.sha256(), 0
        async for piece in request.stream():
            digest.update(piece)
            size += len(piece)
        scope = request.scope
        plain = ("method", "path", "root_path", "scheme", "http_version", "client")
        return JSONResponse(
            {
                **self.identity(),
                **{name: scope[name] for name in plain},
                "raw_path": scope["raw_path"].decode("latin-1"),
                "query": scope["query_string"].decode("latin-1"),
                "headers": [[n.decode(), v.decode("latin-1")] for n, v in scope["headers"]],
                "size": size,
                "sha256": digest.hexdigest(),
                "model": serve.get_multiplexed_model_id(),
            }
        )

    async def do_counts(self, _request):
        return {**self.counts, "running": self.running, "order": self.order[-1000:]}

    async def do_open(self, request):
        """Lets the requests with `?gate=NAME` go on."""
        self.gates.setdefault(request.query_params["name"], asyncio.Event()).set()
        return "open"

    async def do_echo(self, request):
        return Response(await request.body())

    async def do_fail(self, _request):
        raise ValueError("asked to fail")

    async def do_fail_later(self, request):
        """Answers, and fails in a background task once the gate `?name=` is open."""

        async def fail():
            await self.gates.setdefault(request.query_params["name"], asyncio.Event()).wait()
            self.counts[f"{request.query_params['name']} failed"] += 1
            raise ValueError("asked to fail")

        return Response("done", background=BackgroundTask(fail))

    async def do_end_later(self, request):
        """All of the declared body leaves well before the response's end, as behind middleware."""

        async def pieces():
            yield b"done"
            await asyncio.sleep(0.2)
            self.counts[f"{request.query_params['tag']} ended"] += 1

        await request.body()
        return StreamingResponse(pieces(), headers={"content-length": "4"})

    async def do_exit(self, _request):
        os._exit(1)

    async def do_respond(self, request):
        """`?status=201&header=name:value&body=text`, sent exactly as given."""
        query = request.query_params
        response = Response(query.get("body", ""), int(query.get("status", 200)))
        for header in query.getlist("header"):
            name, _, value = header.partition(":")
            response.raw_headers.append((name.encode(), value.encode()))
        return response

    async def do_stream(self, request):
        """`count` events, `pause` seconds apart, or pieces of `size` bytes; then `?fail=1`."""
        query = request.query_params
        tag, size = query.get("tag", ""), int(query.get("size", 0))

        async def events():
            for number in range(int(query.get("count", 3))):
                yield bytes(size) if size else f"data: {number}\n\n"
                self.counts[f"{tag} sent"] += 1
                if "pause" in query:
                    await asyncio.sleep(float(query["pause"]))
            if "fail" in query:
                raise ValueError("asked to fail")

        return StreamingResponse(events(), media_type="text/event-stream")

    # gRPC. `text` is a command, or is echoed.

    async def Unary(self, note, grpc_context):
        command, _, argument = note.text.partition(" ")
        if command == "sleep":
            await self._counted(argument, asyncio.sleep(note.count / 1000))
        elif command == "describe":
            metadata = {k: v for k, v in grpc_context.invocation_metadata() if isinstance(v, str)}
            seen = {**self.identity(), "metadata": metadata}
            return Note(data=JSONResponse({**seen, "model": serve.get_multiplexed_model_id()}).body)
        elif command == "compress":
            grpc_context.set_compression(grpc.Compression.Gzip)
        elif command == "trailers":
            forbidden = [("Upper Case", "a"), ("accent", "é"), ("text-bin", "a"), ("number", 1)]
            grpc_context.set_trailing_metadata([*forbidden, ("fine", "a"), ("fine-bin", b"\xff")])
        elif command in ("status", "abort"):
            grpc_context.set_code(grpc.StatusCode[argument])
            grpc_context.set_details("as asked" if command == "status" else "")
            grpc_context.set_trailing_metadata([("extra", "trailer")])
        if command in ("fail", "abort"):
            raise ValueError("x" * note.count or "asked to fail")
        return note

    async def ServerStream(self, note):
        try:
            for number in range(note.count):
                yield Note(count=number, data=note.data)
                self.counts[f"{note.text} sent"] += 1
        except asyncio.CancelledError:
            self.counts[f"{note.text} cancelled"] += 1
            raise
        if note.text == "fail":
            raise ValueError("asked to fail")

    async def ClientStream(self, notes):
        texts, size = [], 0
        async for note in notes:
            self.counts[f"{note.text} received"] += 1
            texts.append(note.text)
            size += len(note.data)
            await asyncio.sleep(note.count / 1000)
        self.counts[f"{texts[:1]} complete"] += 1
        return Note(text=" ".join(texts), count=size)

    async def Bidi(self, notes, grpc_context):
        async for note in notes:
            if note.text == "compress":
                grpc_context.set_compression(grpc.Compression.Gzip)
            yield Note(text=note.text.upper(), data=note.data)
