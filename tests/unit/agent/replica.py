"""A real agent on a loopback socket, in a replica that has no Ray behind it."""

import asyncio
import contextlib
import functools
import inspect
import socket
import threading
import time
from collections import deque
from types import SimpleNamespace

import grpc

from gateway.agent.agent import Agent, Bootstrap
from gateway.agent.call import MethodShape
from gateway.agent.llm_call import model_for
from gateway.ray_compat.replica.adapter import ReplicaAdapter
from gateway.wire import channel as blocks
from gateway.wire import frames
from gateway.wire.handshake import dial, link_key

SECRET = "secret"
_SHAPES = {"Unary": (0, 0), "ServerStream": (0, 1), "ClientStream": (1, 0), "Bidi": (1, 1)}
ECHO_METHODS = {
    f"/gatewaytest.Echo/{name}": MethodShape(*map(bool, shape), ("tests.apps.echo_pb2", "Note"))
    for name, shape in _SHAPES.items()
}
HEAD = frames.RequestHead(
    "POST", "/", "id", "", "", (), None, None, "1.1", "http", "", "/", b"/", b"", None
)


def on_a_loop(test, run=asyncio.run, seconds=60):
    """Runs an async test, and fails it if a callback or a task of the loop raised."""

    async def checked(*arguments, **keywords):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        await asyncio.wait_for(test(*arguments, **keywords), seconds)
        assert errors == [], errors

    @functools.wraps(test)
    def blocking(*arguments, **keywords):
        run(checked(*arguments, **keywords))

    return blocking


async def until(condition, seconds=30):
    """The longer it has waited, the less often it looks, because looking costs CPU."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never held"
        await asyncio.sleep(min(0.001 + waited / 20, 0.01))
    return result


async def turns(count=20):
    """Lets the loop finish what is ready, for checks that something has not happened."""
    for _ in range(count):
        await asyncio.sleep(0)


class Slots:
    """Like Serve's semaphore, it hands a freed slot straight to the first waiter."""

    def __init__(self, capacity):
        self.capacity, self.load, self.is_stopping, self.watcher = capacity, 0, False, None
        self._waiters = deque()

    @property
    def is_full(self):
        return self.load >= self.capacity

    def try_acquire(self):
        if self.is_full:
            return False
        self.load += 1
        return True

    async def acquire(self):
        if not self.try_acquire():
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def release(self):
        assert self.load > 0, "a slot was released twice"
        if self._waiters and not (waiter := self._waiters.popleft()).done():
            waiter.set_result(None)
        else:
            self.load -= 1

    def watch(self, watcher):
        self.watcher = watcher

    def unwatch(self):
        self.watcher = None


class ServeMetrics:
    def __init__(self):
        self.access_log = True
        self.ongoing = 0
        self.logged = []  # (request id, the error's class, status)
        self.successes = []

    def logs_access(self):
        return self.access_log

    def record_start(self):
        self.ongoing += 1

    def record_success(self, route, ms):
        self.ongoing -= 1
        self.successes.append(route)

    def record_end(self, request, error, status, ms):
        self.ongoing -= 1
        self.logged.append((request.head.request_id, error and type(error), status))

    def flush(self):
        pass


def _grpc_entry(instance):
    """In place of Serve's part of a gRPC call."""

    def call(request, argument):
        method = getattr(instance, request.head.method.rpartition("/")[2])
        wants_context = "grpc_context" in inspect.signature(method).parameters
        return method(argument, request.context) if wants_context else method(argument)

    return SimpleNamespace(
        attach_context=lambda request, context: setattr(request, "context", context),
        input_stream=lambda messages, _: messages,
        call_unary=call,
        call_streaming=call,
        compression=lambda _: None,
        status=lambda _: (None, "", ()),
        explain=lambda _, error: (grpc.StatusCode.INTERNAL, repr(error)),
    )


class Replica:
    """`app` is an ASGI application, and `instance` the object that takes model and gRPC calls."""

    def __init__(
        self, app, capacity, user_loop, instance=None, name="replica", lease=600.0, identity=None
    ):
        self.name = name
        self.slots = Slots(capacity)
        self.metrics = ServeMetrics()
        self.cancelled_children = []
        self.load_samples = []
        user_code = SimpleNamespace(
            instance=instance,
            runs_sync_in_threads=False,
            is_multiplexed=lambda: False,
            llm_server=lambda: None,
        )
        adapter = ReplicaAdapter(
            system_loop=asyncio.get_running_loop(),
            user_loop=user_loop,
            slots=self.slots,
            contexts=SimpleNamespace(
                describe=lambda kind, id, head, method: SimpleNamespace(head=head),
                enter=lambda *_: None,
            ),
            user_code=user_code,
            serve_metrics=self.metrics,
            grpc=_grpc_entry(instance),
            call_http=app,
            span=None,
            cancel_children=self.cancelled_children.append,
            report_load=lambda take: self.load_samples.append(take()),
        )
        sock = socket.create_server(("127.0.0.1", 0))
        self.agent = Agent(adapter, model_for(user_code), sock, identity)
        self.renew(SECRET, lease)

    def renew(self, secret, lease):
        keys = [link_key(secret, self.name)]
        self.agent.renew(Bootstrap("127.0.0.1", None, keys, None, lease, ECHO_METHODS))

    def stop(self):
        self.slots.is_stopping = True
        self.slots.watcher.on_stopping()

    def drop_links(self):
        for peer in list(self.agent.peers):
            peer.channel.abort()

    async def connect(self, secret=SECRET):
        keys, peers = [link_key(secret, self.name)], set(self.agent.peers)
        port = self.agent.port
        channel = await dial("127.0.0.1", port, keys, blocks.MAX_LINK_BLOCK, require_tls=False)
        await until(lambda: self.agent.peers - peers)
        return Worker(channel)


@contextlib.asynccontextmanager
async def replica_of(app, capacity=1, *, threaded=False, **options):
    """With `threaded`, the user's loop has a thread of its own, as it has by default in Serve."""
    loop = asyncio.new_event_loop() if threaded else asyncio.get_running_loop()
    if threaded:
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
    replica = Replica(app, capacity, loop, **options)
    try:
        yield replica
    finally:
        replica.agent._listener.close()
        replica.agent._stats.close()
        replica.drop_links()
        await turns()
        if threaded:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


class Worker:
    """The worker's end of a link, frame by frame."""

    def __init__(self, channel):
        self.channel = channel
        self.frames = []
        channel.start(lambda array: self.frames.append(frames.decode(array)), lambda: None)

    def send(self, *sent):
        for frame in sent:
            self.channel.send(frames.encode(frame))

    def open(self, stream, data=b"", more=False, *, granted=False, kind="http", **head):
        head = HEAD._replace(request_id=str(stream), **head)
        self.send(frames.Open(stream, granted, kind, head, data, more))

    def received(self, cls):
        return [frame for frame in self.frames if type(frame) is cls]

    async def take(self, cls):
        frame = (await until(lambda: self.received(cls)))[0]
        self.frames = [other for other in self.frames if other is not frame]
        return frame

    def replies(self, stream):
        return [reply for reply in self.received(frames.Reply) if reply.stream == stream]

    def body(self, stream):
        return b"".join(reply.data for reply in self.replies(stream))

    async def response(self, stream):
        """Waits until the stream has ended."""
        await until(lambda: any(reply.end for reply in self.replies(stream)))
        first, last = self.replies(stream)[0], self.replies(stream)[-1]
        _, failed, _ = last.end
        return SimpleNamespace(
            status=first.head and first.head[0],
            body=self.body(stream),
            finish=next((reply.finish for reply in self.replies(stream) if reply.finish), None),
            raised=failed,
        )


async def read_body(receive):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message["body"], message["more_body"]
    return body


async def respond(send, body, more=False):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body, "more_body": more})


async def echo(scope, receive, send):
    """Holds its slot until the request's body ends."""
    await respond(send, await read_body(receive))
