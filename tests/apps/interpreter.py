"""Handlers that do what each request's script says, and keep a journal of what happened to them.

tests/e2e/generated/cases.py describes the scripts. A script has one pause at most, at which the
handler waits for its client to act. So no outcome depends on how fast either side is.
"""

import asyncio
import contextlib
import functools
import json
import time
import zlib
from collections import defaultdict

from anyio import from_thread
from fastapi import FastAPI, HTTPException, Request, WebSocket
from ray import serve
from ray.serve.exceptions import BackPressureError
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from tests.apps.probe import deployment

ERRORS = {
    "bug": ValueError,
    "http": lambda: HTTPException(418, "short and stout"),
    "cancelled": asyncio.CancelledError,
    "timeout": TimeoutError,
    "overload": lambda: BackPressureError(num_queued_requests=1, max_queued_requests=1),
}


def payload(size, mark=0):
    return (b"%d:" % mark + b"abcdefg" * (size // 7 + 1))[:size]


def digest(data):
    return [
        type(data).__name__,
        len(data),
        zlib.crc32(data.encode() if type(data) is str else data),
    ]


async def wait(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


class Child:
    def __init__(self):
        self.states = defaultdict(dict)
        self.releases = defaultdict(asyncio.Event)

    async def note(self, run, name):
        self.states[run][name] = "written"
        return serve.context._get_serve_request_context().request_id

    async def hold(self, run, name):
        self.states[run][name] = "running"
        try:
            await self.releases[run, name].wait()
            self.states[run][name] = "finished"
        except asyncio.CancelledError:
            self.states[run][name] = "cancelled"
            raise

    async def has_begun(self, run, name):
        await wait(lambda: name in self.states[run], 60)

    async def release(self, run, name):
        self.releases[run, name].set()

    async def report(self, run, count, cancels_are_due, patience):
        states = self.states[run]
        await wait(lambda: len(states) >= count, patience)
        await wait(lambda: not cancels_are_due or "running" not in states.values(), patience)
        report = dict(states)
        for name in report:
            self.releases[run, name].set()
        return report


class Run:
    """One request. Each method that a script can name is a step."""

    def __init__(self):
        self.journal, self.paused, self.cancelled = [], False, False
        self.sent = 0  # bytes of a stream, or WebSocket messages
        self.released = asyncio.Event()
        self.calls = self.active = 0
        self.task = self.paused_in = None

    def begin(self, connection, child):
        self.connection, self.child = connection, child
        self.name = connection.query_params["run"]
        self.script = json.loads(connection.query_params["script"])
        return self

    @property
    def has_ended(self):
        return self.task is not None and self.task.done() and not self.active

    async def steps(self, steps):
        self.active += 1
        try:
            for name, *arguments in steps:
                self.journal.append([name, await getattr(self, name)(*arguments)])
        finally:
            self.active -= 1

    def _call(self, method):
        self.calls += 1
        name = f"{self.calls} {method}"
        return name, getattr(self.child, method).remote(self.name, name)

    async def context(self):
        context, scope = serve.context._get_serve_request_context(), self.connection.scope
        names = ("type", "asgi", "scheme", "http_version", "root_path", "path", "extensions")
        seen = [context.request_id, context.route, context.multiplexed_model_id, context.app_name]
        return [*seen, sorted(scope), *map(scope.get, names)]

    async def call(self):
        return await self._call("note")[1]

    async def forget(self):
        """Starts a call, and does not wait for it."""
        name, self.last_call = self._call("hold")
        await self.child.has_begun.remote(self.name, name)
        return name

    async def fail(self, error):
        raise ERRORS[error]()

    async def read(self):
        return digest(await self.connection.body())

    async def pause(self, how):
        try:
            await self._pause(how)
        except asyncio.CancelledError:
            self.cancelled = True
            self.journal.append(["cancelled"])
            if "notes" in self.script["on_cancel"]:
                self._call("note")
            if "returns" not in self.script["on_cancel"]:
                raise

    async def _pause(self, how):
        if how == "child":
            self.paused_in = await self.forget()
        self.paused = True
        if how == "child":
            await self.last_call
        elif how == "upload":
            await self.connection.body()
        elif how == "listen":
            while (await self.connection.receive())["type"] != "http.disconnect":
                pass
        else:
            await self.released.wait()

    # HTTP

    async def piece(self, size):
        self.sent += size

    async def _stream(self, steps):
        for number, step in enumerate(steps):
            await self.steps([step])
            if step[0] == "piece":
                yield payload(step[1], number)

    def _sync_stream(self, steps):
        for number, step in enumerate(steps):
            from_thread.run(self.steps, [step])
            if step[0] == "piece":
                yield payload(step[1], number)

    def answer(self):
        kind, value = self.script["answer"]
        if kind == "value":
            return value
        after = self.script["after"]
        options = {
            "status_code": self.script["status"],
            "headers": self.script["headers"],
            "background": BackgroundTask(self.steps, after) if after else None,
        }
        if kind == "bytes":
            return Response(payload(value), **options)
        items = self._stream(value) if kind == "stream" else self._sync_stream(value)
        return StreamingResponse(items, **options)

    # WebSockets

    async def accept(self, subprotocol):
        await self.connection.accept(subprotocol, [(b"x-greeting", b"hello")])

    async def deny(self, status):
        await self.connection.send_denial_response(Response("no", status, {"x-why": "rules"}))

    async def close(self, code, reason):
        await self.connection.close(code, reason)

    async def receive(self):
        # Round Starlette's own, which refuses to read a second disconnect.
        message = await self.connection._receive()
        if message["type"] == "websocket.disconnect":
            return ["disconnect", message["code"], message.get("reason", "")]
        return digest(message["text"] if message.get("text") is not None else message["bytes"])

    async def send(self, size, as_text):
        self.sent += 1
        data = payload(size, self.sent)
        socket = self.connection
        await (socket.send_text(data.decode()) if as_text else socket.send_bytes(data))

    async def hurry(self, count, size):
        """Gives up on each send that takes long, and returns the digests of the others."""
        sent = []
        for number in range(count):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.connection.send_bytes(payload(size, number)), 0.005)
                sent.append(digest(payload(size, number)))
        return sent

    async def together(self, sizes):
        await asyncio.gather(*(self.send(size, False) for size in sizes))


class Plain:
    """Serves scripts as a plain callable."""

    def __init__(self):
        self.runs = defaultdict(Run)

    @functools.cached_property
    def child(self):
        return serve.get_deployment_handle("Child", "interpreter")

    def run_of(self, connection):
        return self.runs[connection.query_params["run"]].begin(connection, self.child)

    async def serve(self, request):
        run = self.run_of(request)
        run.task = getattr(request.state, "task", None) or asyncio.current_task()
        await run.steps(run.script["before"])
        return run.answer()

    async def control(self, request):
        """The test's side channel: waits for a run's pause, or releases it and reports its end."""
        query = request.query_params
        run, patience = self.runs[query["run"]], float(query["patience"])
        if query["until"] == "paused":
            await wait(lambda: run.paused or run.has_ended, patience)
            return {"paused": run.paused, "sent": run.sent}
        await wait(lambda: run.cancelled or run.has_ended, float(query["notice"]))
        run.released.set()
        if run.paused_in and not run.cancelled:
            await self.child.release.remote(query["run"], run.paused_in)
        await wait(lambda: run.has_ended, patience)
        report = {"journal": run.journal, "ended": run.has_ended, "children": {}}
        if run.calls:
            arguments = (query["run"], run.calls, run.cancelled, patience / 4)
            report["children"] = await self.child.report.remote(*arguments)
        del self.runs[query["run"]]
        return report

    async def __call__(self, request):
        return await (self.control if "until" in request.query_params else self.serve)(request)


def build_plain():
    return deployment(Plain).bind()


def build():
    @serve.ingress(_application)
    class Interpreter:
        def __init__(self, _child):
            pass

    return deployment(Interpreter).bind(deployment(Child).bind())


def _application():
    """The same handlers under FastAPI. It is built in the replica, so that nothing is pickled."""
    plain, api, inner = Plain(), FastAPI(), FastAPI()

    @inner.middleware("http")
    async def passes(request, call_next):
        return await call_next(request)

    @api.api_route("/async", methods=["GET", "HEAD", "POST"])
    @inner.api_route("/", methods=["GET", "HEAD", "POST"])
    async def on_the_loop(request: Request):
        return await plain(request)

    @api.api_route("/sync", methods=["GET", "HEAD", "POST"])
    def on_a_thread(request: Request):
        return from_thread.run(plain.serve, request)

    @api.websocket("/socket")
    async def socket(socket: WebSocket):
        run = plain.run_of(socket)
        run.task = asyncio.current_task()
        await run.steps(run.script["steps"])

    def noting_the_task(app):
        async def call(scope, receive, send):
            scope["state"]["task"] = asyncio.current_task()
            await app(scope, receive, send)

        return call

    api.mount("/middleware", inner)
    api.add_middleware(noting_the_task)
    return api
