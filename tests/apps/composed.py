"""A composed application that runs whatever program it is sent.

    Front -> Middle -> Leaf, and Front -> Leaf

A program is an async function of the `Front` replica, pickled by value.
"""

import asyncio
import hashlib
import os
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict

import ray
from ray import cloudpickle, serve
from starlette.responses import Response

# An array of this many goes through the object store.
TOO_MANY_NUMBERS = 2**21 + 1


class Refusal(ValueError):
    def __init__(self, code):
        super().__init__(code)
        self.code = code


class Stubborn(Exception):
    """It cannot be unpickled."""

    def __init__(self, first, second):
        super().__init__(first)


ERRORS = {
    "key": lambda: KeyError("missing"),
    "own": lambda: Refusal(7),
    "timeout": lambda: TimeoutError("slow"),
    "stubborn": lambda: Stubborn(1, 2),
    "unpicklable": lambda: RuntimeError(threading.Lock()),
    "cancelled": asyncio.CancelledError,
    "stop": StopAsyncIteration,
}


class Steps:
    """The methods of `Middle` and `Leaf`. Each call leaves its mark under its `tag`."""

    def __init__(self, below=None, version="1"):
        self.below = below
        self.version = version
        self.events = defaultdict(list)
        self.gates = defaultdict(asyncio.Event)
        self.running = self.most_running = 0

    async def __call__(self, *arguments, **keywords):
        return arguments, keywords

    async def echo(self, tag, value):
        self.events[tag].append("echo")
        return value

    def echo_sync(self, tag, value):
        self.events[tag].append("echo_sync")
        return value

    async def fail(self, tag, kind):
        self.events[tag].append("fail")
        raise ERRORS[kind]()

    async def make(self, tag, kind):
        import numpy

        self.events[tag].append("make")
        return {
            "attached": lambda: [numpy.arange(400_000), bytes(100_000)],
            "large": lambda: numpy.arange(TOO_MANY_NUMBERS),
            "reference": lambda: {"inner": ray.put([1, 2, 3])},
            "unpicklable": threading.Lock,
            "error": lambda: KeyError("returned"),
        }[kind]()

    async def fetch(self, tag, holder):
        self.events[tag].append("fetch")
        return await holder["inner"]

    async def mutate(self, tag, items):
        self.events[tag].append("mutate")
        items.append("changed")
        return items

    async def call(self, tag, handle, value):
        self.events[tag].append("call")
        return await handle.echo.remote(tag, value)

    async def relay(self, tag, method, *arguments):
        self.events[tag].append("relay")
        return await getattr(self.below, method).remote(tag, *arguments)

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.005)
    async def doubled(self, values):
        return [value * 2 for value in values]

    @serve.multiplexed(max_num_models_per_replica=4)
    async def load(self, model_id):
        return f"model {model_id}"

    async def context(self, tag):
        context = serve.context._get_serve_request_context()
        model_id = serve.get_multiplexed_model_id()
        model = model_id and await self.load(model_id)
        return context.request_id, context.route, model, getattr(context, "session_id", "")

    async def grpc_metadata(self, name):
        context = serve.context._get_serve_request_context().grpc_context
        return dict(context.invocation_metadata())[name]

    async def count(self, tag, items, error=None):
        for item in items:
            yield item
        self.events[tag].append("counted")
        if error:
            raise ERRORS[error]()

    def count_sync(self, tag, items, error=None):
        yield from items
        self.events[tag].append("counted")
        if error:
            raise ERRORS[error]()

    async def flood(self, tag, count, size):
        for _ in range(count):
            self.events[tag].append("item")
            yield bytes(size)

    async def hold(self, tag):
        """Until `open`."""
        self.events[tag].append("held")
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self.gates[tag].wait()
        except asyncio.CancelledError:
            self.events[tag].append("cancelled")
            raise
        finally:
            self.running -= 1
        self.events[tag].append("released")
        return tag

    async def hold_stream(self, tag):
        yield "first"
        yield await self.hold(tag)

    async def open(self, tag):
        self.gates[tag].set()

    async def seen(self, tag):
        return self.events[tag]

    async def crowd(self, seconds):
        self.running += 1
        most = self.running
        await asyncio.sleep(seconds)
        self.running -= 1
        return most

    async def digest(self, body, seconds=0.0):
        await asyncio.sleep(seconds)
        replica = serve.get_replica_context().replica_id.unique_id
        sha256 = hashlib.sha256(body).hexdigest()
        return {"sha256": sha256, "replica": replica, "version": self.version}

    async def die(self, path):
        with open(path, "a") as file:
            file.write("ran\n")
        os._exit(1)


class Front:
    def __init__(self, middle, leaf):
        self.middle, self.leaf = middle, leaf

    async def __call__(self, request):
        """Answers a POST as `tests.apps.probe` does, with the leaf's replica and version."""
        body = await request.body()
        if request.method == "PUT":
            program, arguments = cloudpickle.loads(body)
            try:
                return Response(cloudpickle.dumps(await program(self, *arguments)))
            except Exception:
                return Response(traceback.format_exc(), 500)
        seconds = float(request.query_params.get("sleep", 0))
        return await self.middle.forward.remote(body, seconds)

    async def Unary(self, note):
        return type(note)(text=await self.leaf.grpc_metadata.remote(note.text))


class Middle(Steps):
    async def forward(self, body, seconds):
        return await self.below.digest.remote(body, seconds)

    async def run(self, program):
        return await program(self)

    @serve.batch(max_batch_size=1)
    async def run_batched(self, programs):
        return [await program(self) for program in programs]

    async def carries(self):
        before = tally()["carried"]
        await self.below.echo.remote("", 0)
        return tally()["carried"] > before


def tally():
    """In a replica: its calls so far, as "carried" or by the reason why not."""
    counts = Counter()
    for name, module in list(sys.modules.items()):
        if name.endswith(".agent.stats"):
            for callee in list(module.by_callee.values()):
                counts += Counter(callee.not_carried, carried=callee.carried)
    return counts


async def until(condition, seconds=60):
    """For programs. `condition` is an async function."""
    deadline = time.monotonic() + seconds
    while not (result := await condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
    return result


def composed(version="1", **leaf_options):
    """Another `version` or other options change only the leaf."""

    def deployment(cls, name, code_version, **options):
        options = {
            "max_ongoing_requests": 50,
            "ray_actor_options": {"num_cpus": 0},
            "graceful_shutdown_wait_loop_s": 0.2,
        } | options
        made = serve.deployment(cls, name=name, **options)
        made._version = code_version  # or each deploy would replace every replica
        return made

    def build():
        leaf = deployment(Steps, "Leaf", version, **leaf_options).bind(version=version)
        middle = deployment(Middle, "Middle", "1").bind(leaf)
        return deployment(Front, "Front", "1").bind(middle, leaf)

    return build
