"""Ways to use a handle, as programs for `tests.apps.composed`. Each returns what it observed."""

import asyncio
import contextlib
import dataclasses
import threading

import msgpack
import numpy
import ray
from ray import serve

from tests.apps.composed import ERRORS, tally, until


@dataclasses.dataclass
class Point:
    x: object


def describe(value):
    """Plain data that is equal only if a user could not tell the values apart."""
    if isinstance(value, numpy.ndarray):
        flags = value.flags.writeable, value.flags.f_contiguous
        return "array", str(value.dtype), value.shape, flags, float(value.sum())
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [describe(item) for item in value]
    if isinstance(value, dict):
        return "dict", [(describe(key), describe(item)) for key, item in value.items()]
    if isinstance(value, Point):
        return "Point", describe(value.x)
    if isinstance(value, ray.ObjectRef):
        return "ref"
    return type(value).__name__, repr(value)[:200]


def describe_error(error):
    classes = [cls.__name__ for cls in type(error).__mro__]
    in_traceback = [name for name in ("in fail", "in count") if name in str(error)]
    if isinstance(error, TimeoutError):
        in_traceback = []  # Serve loses this one's traceback. docs/internals.md lists it.
    if in_traceback == ["in count"] and "raised StopAsyncIteration" in str(error):
        in_traceback = []  # Serve loses this one's too, in a stream.
    code = getattr(error, "code", None)
    return "raised", classes, in_traceback, code().name if callable(code) else code


async def outcome(awaitable):
    try:
        return describe(await awaitable)
    except (Exception, asyncio.CancelledError) as error:
        return describe_error(error)


def start(front, tag, call):
    """`call` is (deployment, method, arguments). ("response", call) and the like are built here."""
    deployment, method, arguments = call
    built = [build(front, tag, argument) for argument in arguments]
    return getattr(getattr(front, deployment), method).remote(tag, *built)


def build(front, tag, argument):
    kind, content = argument
    return {
        "value": lambda: content,
        "response": lambda: start(front, tag, content),
        "nested response": lambda: [front.leaf.remote()],
        "ref": lambda: ray.put(content),
        "nested ref": lambda: {"inner": ray.put(content)},
        "handle": lambda: front.leaf,
        "array": lambda: numpy.ones((content, 2), order="F"),
        "lock": threading.Lock,
    }[kind]()


async def awaited(front, tag, call):
    return await outcome(start(front, tag, call))


async def awaited_twice(front, tag, call):
    response = start(front, tag, call)
    return await asyncio.gather(outcome(response), outcome(response)), await outcome(response)


async def from_a_thread(front, tag, call):
    return await outcome(asyncio.to_thread(lambda: start(front, tag, call).result(timeout_s=60)))


async def as_reference(front, tag, call):
    async def get():
        ref = await start(front, tag, call)._to_object_ref()
        assert type(ref) is ray.ObjectRef
        return await ref

    return await outcome(get())


async def cancelled_late(front, tag, call):
    response = start(front, tag, call)
    first = await outcome(response)
    with contextlib.suppress(Exception):  # Serve raises the error of a call that it could not send.
        response.cancel()
    return first, response.cancelled()


async def _drain(items):
    seen = []
    try:
        async for item in items:
            seen.append(describe(item))
    except (Exception, asyncio.CancelledError) as error:
        seen.append(describe_error(error))
    return seen


async def streamed(front, tag, method, items, error, how):
    response = getattr(front.leaf.options(stream=True), method).remote(tag, items, error)

    async def by_reference():
        async for ref in await response._to_object_ref_gen():
            yield await ref

    async def on_a_thread():
        while (item := await asyncio.to_thread(next, response, tag)) is not tag:
            yield item

    readers = {"async": lambda: response, "thread": on_a_thread, "references": by_reference}
    return await _drain(readers[how]())


async def misused(front, tag, how):
    if how.startswith("stream of "):
        method = getattr(front.leaf.options(stream=True), how.removeprefix("stream of "))
        try:
            return await anext(method.remote(tag, 1))
        except Exception as error:
            return describe_error(error), str(getattr(error, "cause", error))
    if how == "generator with no stream":
        return await outcome(front.leaf.count.remote(tag, [1]))
    if how == "wrong arguments":
        return await outcome(front.leaf.echo.remote())
    return await outcome(front.leaf.absent.remote())


async def batched(front, tag, values):
    return await asyncio.gather(*(outcome(front.leaf.doubled.remote(value)) for value in values))


async def copied(front, tag, value):
    items = [value]
    returned = await front.leaf.mutate.remote(tag, items)
    (first, second), keywords = await front.leaf.remote(items, items, name=items)
    return describe((items, returned, first is second, keywords))


async def with_context(front, tag, model_id, session_id):
    options = {"multiplexed_model_id": model_id}
    if hasattr(front.leaf.handle_options, "session_id"):
        options["session_id"] = session_id
    request_id, route, *rest = await front.leaf.options(**options).context.remote(tag)
    own = serve.context._get_serve_request_context()
    below = await front.middle.relay.remote(tag, "context")
    return request_id == below[0] == own.request_id, route == below[1] == own.route, rest, below[2:]


async def has_seen(handle, tag, event, count=1):
    async def seen():
        return (await handle.seen.remote(tag)).count(event) >= count

    await until(seen)


async def interrupted(front, tag, depth, how):
    """A call that is running in the leaf, one or two deployments down."""
    response = front.leaf.hold.remote(tag) if depth == 1 else front.middle.relay.remote(tag, "hold")
    await has_seen(front.leaf, tag, "held")
    seen = []
    if how == "cancel":
        response.cancel()
        await has_seen(front.leaf, tag, "cancelled")
    else:
        if how == "wait_for":
            seen.append(await outcome(asyncio.wait_for(response, 0.01)))
            # Only Serve's gRPC transport cancels a running call when the wait for it ends.
            if not getattr(front.leaf.handle_options, "_by_reference", True):
                await has_seen(front.leaf, tag, "cancelled")
        else:
            seen.append(await outcome(asyncio.to_thread(response.result, timeout_s=0.01)))
        await front.leaf.open.remote(tag)
    return seen, await outcome(response)


async def stream_interrupted(front, tag, how):
    response = front.leaf.options(stream=True).hold_stream.remote(tag)
    first = await anext(response)
    await has_seen(front.leaf, tag, "held")
    if how == "cancel":
        response.cancel()
        await has_seen(front.leaf, tag, "cancelled")
        return first, await outcome(anext(response))
    del response
    await front.leaf.open.remote(tag)
    await has_seen(front.leaf, tag, "released")
    return first


async def observe(front, tag, patterns):
    """Runs the patterns side by side. Returns their outcomes and side effects, and the tally."""

    async def one(own_tag, pattern, *arguments):
        result = await pattern(front, own_tag, *arguments)
        effects = [await handle.seen.remote(own_tag) for handle in (front.middle, front.leaf)]
        return result, [sorted(events) for events in effects]

    before = tally()
    runs = (one(f"{tag}-{number}", *pattern) for number, pattern in enumerate(patterns))
    return await asyncio.gather(*runs), tally() - before


def needs_a_router_thread(pattern):
    way, *arguments = pattern
    return way is from_a_thread or (
        way in (streamed, interrupted) and arguments[-1] in ("thread", "timeout_s")
    )


def is_cancelled_unawaited(pattern):
    """On one loop, Serve does not cancel such a call. docs/internals.md lists it."""
    return pattern[0] is interrupted and pattern[-1] == "cancel"


def echo(kind, content=None):
    return "leaf", "echo", ((kind, content),)


def on_leaf(method, value):
    return "leaf", method, (("value", value),)


# A handler that cancels itself trips Serve up. docs/handles.md lists it.
SAME_ERRORS = sorted(ERRORS.keys() - {"cancelled"})
KINDS_OF_RESULT = ["attached", "large", "reference", "unpicklable", "error"]
WAYS = [
    awaited,
    awaited_twice,
    from_a_thread,
    as_reference,
    cancelled_late,
]
READERS = ["async", "thread", "references"]
MISUSES = [
    *("stream of echo", "stream of echo_sync"),
    *("generator with no stream", "wrong arguments", "no method"),
]
EXTENSIONS = [msgpack.ExtType(5, b"x"), [msgpack.ExtType(5, b"x"), numpy.eye(2)]]
INTERRUPTIONS = ["cancel", "wait_for", "timeout_s"]
# Patterns of which every call takes the link.
CARRIED = {
    "values": [(way, echo("value", {"a": (1, [b"x"])})) for way in WAYS],
    "arrays": [(awaited, echo("array", rows)) for rows in (1, 6000, 60_000)],
    "plain arrays": [(awaited, echo("value", {"x": numpy.eye(3), "y": [numpy.arange(4), 1]}))],
    "extension types": [(awaited, echo("value", value)) for value in EXTENSIONS],
    "errors": [(way, on_leaf("fail", kind)) for way in WAYS[1:4] for kind in SAME_ERRORS],
    "results": [(way, on_leaf("make", kind)) for way in WAYS[1:4] for kind in KINDS_OF_RESULT],
    "chained": [(awaited, echo("response", echo("response", echo("value", 1))))],
    "large values": [
        (awaited, echo("response", echo("array", 200_000))),
        (awaited, ("middle", "relay", (("value", "echo"), ("value", b"ab" * 1_000_000)))),
        (copied, numpy.arange(20_000)),
        (streamed, "count", [numpy.full(70_000, n) for n in range(6)] + [b"end"], "own", "async"),
    ],
    "misuse": [(misused, how) for how in MISUSES],
    "interrupted": [(interrupted, n, how) for n in (1, 2) for how in INTERRUPTIONS],
    "streams": [
        *((streamed, "count", [1, "two"], "own", how) for how in READERS),
        *((streamed, method, [1], "stop", "async") for method in ("count", "count_sync")),
        *((stream_interrupted, how) for how in ("cancel", "drop")),
    ],
}
