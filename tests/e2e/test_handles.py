"""Handle calls on the link mean what they mean in Serve.

`linked` and `routed` are one application, under the default of `--link-handles`. The first is
called through the gateway, and the second through Serve's proxy, so it stays with Serve's router.
"""

import asyncio
import os
import pickle
import socket
import sys
import threading
import time
from collections import Counter
from unittest import mock

import grpc
import httpx
import numpy
import pytest
import ray
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from ray import serve
from starlette.middleware.base import BaseHTTPMiddleware

from gateway.wire import channel as blocks
from gateway.wire import frames
from gateway.wire.handshake import HandshakeError, bridge_key, dial, link_key
from tests.apps import call_patterns as patterns
from tests.apps.call_patterns import CARRIED, KINDS_OF_RESULT, READERS, WAYS, echo, on_leaf
from tests.apps.composed import TOO_MANY_NUMBERS, Steps, composed, tally, until
from tests.apps.echo_pb2 import Note
from tests.apps.echo_pb2_grpc import EchoStub
from tests.support.gateways import TOKEN
from tests.support.process import eventually
from tests.support.programs import FIRST_RAY, compare, run, tally_of, wait_until_carried
from tests.support.watch import status

# Replicas run this module's programs, and should not have to import pytest for that.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def narrow():
    options = {"max_ongoing_requests": 2, "max_queued_requests": 3}
    return serve.deployment(Steps, ray_actor_options={"num_cpus": 0}, **options).bind()


@pytest.fixture(scope="module")
def urls(cluster, deploy, gateway, ray_version):
    if ray_version < FIRST_RAY:
        pytest.skip("this Ray's handle calls stay with Serve")
    deploy(linked=composed(), routed=composed(), other=narrow)
    wait_until_carried(f"{gateway.url}/linked")
    return f"{gateway.url}/linked", f"{cluster.proxy_url}/routed"


@pytest.fixture
def linked(urls):
    return urls[0]


# The differential test

plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
values = st.recursive(
    plain | st.binary().map(bytearray) | st.just(2**70) | st.just("\ud800"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
        | inner.map(patterns.Point)
    ),
    max_leaves=5,
)
errors = st.sampled_from(patterns.SAME_ERRORS)
# Serve's router hangs on an argument that is the response of a call that raised a TimeoutError.
passed_errors = errors.filter(lambda kind: kind != "timeout")
# Only the middle gets it. In Serve's router, a replica that calls itself can hang or abort.
LEAF = ("handle", None)


def tagged(kind, content):
    return st.tuples(st.just(kind), content)


def calls_with(arguments):
    on_either = st.one_of(
        st.tuples(st.sampled_from(["echo", "echo_sync"]), st.tuples(arguments)),
        tagged("fail", st.tuples(tagged("value", passed_errors))),
        tagged("make", st.tuples(tagged("value", st.sampled_from(KINDS_OF_RESULT)))),
        tagged("fetch", st.tuples(tagged("nested ref", plain))),
    )
    return st.one_of(
        st.tuples(st.just("middle"), st.just("call"), st.tuples(st.just(LEAF), arguments)),
        on_either.map(lambda call: ("leaf", *call)),
        on_either.map(lambda call: ("middle", "relay", (("value", call[0]), *call[1]))),
    )


simple_arguments = st.one_of(
    tagged("value", values),
    tagged("array", st.sampled_from([1, 6000, 100_000])),
    tagged("ref", st.integers()),
    st.sampled_from([("lock", None), ("nested response", None)]),
)
calls = st.recursive(
    calls_with(simple_arguments), lambda inner: calls_with(tagged("response", inner)), max_leaves=3
)
call_patterns = st.one_of(
    st.tuples(st.sampled_from(WAYS), calls),
    st.tuples(st.just(patterns.awaited), calls),
    st.tuples(
        st.just(patterns.streamed),
        st.sampled_from(["count", "count_sync"]),
        st.lists(plain | st.just(numpy.zeros(150_000)), max_size=4),
        st.none() | errors,
        st.sampled_from(READERS),
    ),
    st.tuples(st.just(patterns.batched), st.lists(st.integers(), max_size=6)),
    st.tuples(st.just(patterns.copied), values),
    st.tuples(st.just(patterns.with_context), *[st.sampled_from(["", "a", "b"])] * 2),
)


# Shrinking against a cluster takes many minutes.
@settings(max_examples=40, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(st.lists(call_patterns, min_size=1, max_size=4))
def test_drawn_patterns_have_the_same_results_errors_and_effects(urls, drawn):
    compare(urls, drawn)


@pytest.mark.smoke
@pytest.mark.parametrize("name", CARRIED)
def test_these_patterns_take_the_link_and_match(urls, name):
    assert compare(urls, CARRIED[name]).keys() == {"carried"}


def test_a_handler_that_cancels_itself_is_a_cancelled_call(linked):
    outcome = run(linked, patterns.awaited, "own cancel", on_leaf("fail", "cancelled"))
    assert outcome == patterns.describe_error(asyncio.CancelledError())


def test_a_timeout_keeps_its_remote_traceback(linked):
    async def program(front):
        try:
            await front.leaf.fail.remote("own timeout", "timeout")
        except TimeoutError as error:
            return str(error)

    assert "in fail" in run(linked, program)


@pytest.mark.parametrize(
    ("reason", "argument"),
    [
        ("object_ref", ("ref", 1)),
        ("object_ref", ("nested ref", 1)),
        ("large", ("array", TOO_MANY_NUMBERS // 2 + 1)),
        ("unpicklable", ("lock", None)),
        ("response_argument", ("response", on_leaf("fail", "own"))),
        ("response_argument", ("response", on_leaf("make", "large"))),
    ],
)
def test_what_the_link_cannot_carry_is_counted_and_matches(urls, reason, argument):
    counts = compare(urls, [(patterns.awaited, echo(*argument))])
    assert counts - Counter(carried=counts["carried"]) == {reason: 1}


async def after_serves_router(front, tag):
    """Serve's router takes the first at once, and the second once its argument has come."""
    at_once = front.leaf.echo.remote(tag, ray.put(numpy.arange(3)))
    later = front.leaf.fetch.remote(tag, front.leaf.make.remote(tag, "reference"))
    return await patterns.outcome(front.middle.remote(at_once, name=later))


def test_a_call_whose_argument_came_back_through_ray_takes_the_link_again(urls):
    counts = compare(urls, [(after_serves_router,)])
    assert counts - Counter(carried=counts["carried"]) == {"object_ref": 1, "response_argument": 1}


@pytest.mark.smoke
def test_an_older_ray_keeps_its_calls(deploy, gateway, http, ray_version):
    if ray_version >= FIRST_RAY:
        pytest.skip("this Ray's handle calls take the link")
    deploy(linked=composed())
    url = f"{gateway.url}/linked"
    assert http.post(url).json()["version"] == "1"
    assert not run(url, tally_of)


# Whose calls take the link


async def count_own_call(steps):
    before = tally()
    await steps.below.echo.remote("", 0)
    return tally() - before


async def below_serves_router(front):
    """The reference sends the first hop through Serve's router."""
    return await front.middle.run.remote(ray.put(count_own_call))


async def below_a_batch(front):
    return await front.middle.run_batched.remote(count_own_call)


@pytest.mark.parametrize("program", [below_serves_router, below_a_batch])
def test_only_a_gateways_request_takes_the_link_at_any_depth(cluster, linked, program):
    assert run(linked, program) == {"carried": 1}
    assert run(f"{cluster.proxy_url}/linked", program) == {"other_traffic": 1}


def misdirect(actor, port):
    """Advertise another port. Returns the one that was advertised before."""
    before, *rest = actor._gateway_handle_endpoint
    actor._gateway_handle_endpoint = (port, *rest)
    return before


async def call_walled(front, count):
    handle = front.walled = vars(front).get("walled") or serve.get_app_handle("walled")
    before = tally()
    responses = [handle.echo.remote("", 7) for _ in range(count)]
    assert await asyncio.gather(*responses) == [7] * count
    # The pool numbers each call that it is given, and only those can wait for a dial.
    calls = [getattr(each._replica_result_future, "_control", None) for each in responses]
    return tally() - before, any(call and call.arrival for call in calls)


def test_a_callee_that_cannot_be_reached_is_named_and_no_call_waits_for_it(
    cluster, deploy, gateway, linked
):
    deploy(walled=narrow)
    [replica] = cluster.replicas("walled")
    eventually(lambda: cluster.in_replica(replica, getattr, "_gateway_handle_endpoint", None))
    # It never answers, as behind a firewall that drops packets.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        real_port, waits = cluster.in_replica(replica, misdirect, port), []

        def named():
            counts, waited = run(linked, call_walled, 3)
            waits.append(waited)
            found = [d for d in status(gateway)["diagnoses"] if d["application"] == "linked"]
            return counts["unreachable"] == 3 and any(f":{port}," in d["message"] for d in found)

        eventually(named, 60, interval=0.25)
        assert not any(waits)
        cluster.in_replica(replica, misdirect, real_port)
    eventually(lambda: run(linked, call_walled, 3) == ({"carried": 3}, True), 60, interval=0.25)


# What only the link could get wrong


@pytest.mark.parametrize("size", [200_000, 3_000_000, 8 * TOO_MANY_NUMBERS])
def test_large_items_of_a_stream_arrive_as_references(linked, size):
    async def program(front):
        async def read():
            response = front.leaf.options(stream=True).flood.remote("references", 3, size)
            return [len(await ref) async for ref in await response._to_object_ref_gen()]

        return [await asyncio.gather(read(), read(), read()) for _ in range(20)]

    assert run(linked, program) == [[[size] * 3] * 3] * 20


async def other_app(front):
    """A handle to `other`, once its calls are carried."""
    if "other" not in vars(front):
        front.other = serve.get_app_handle("other")

    async def carried():
        before = tally()["carried"]
        await front.other.remote()
        return tally()["carried"] > before

    await until(carried)
    return front.other


async def fill_the_queue(front, tag):
    other = await other_app(front)
    before = tally()
    responses = [other.crowd.remote(0.5) for _ in range(7)]
    responses[3].cancel()
    late = other.crowd.remote(0)
    results = await asyncio.gather(*responses, late, return_exceptions=True)
    return [r if type(r) is int else type(r).__name__ for r in results], tally() - before


def test_a_full_queue_raises_and_a_cancelled_call_leaves_it(linked, tag):
    results, counts = run(linked, fill_the_queue, tag)
    assert results[:2] == [1, 2]
    assert results[3] == "RequestCancelledError"
    assert results[5:7] == ["BackPressureError"] * 2
    assert {results[2], results[4], results[7]} <= {1, 2}
    assert counts.keys() == {"carried"}


async def crowd(front, calls):
    other = await other_app(front)

    async def in_turn():
        return [await other.crowd.remote(0.02) for _ in range(calls)]

    return [n for seen in await asyncio.gather(in_turn(), in_turn(), in_turn()) for n in seen]


async def crowd_by_serve(front, calls):
    other = serve.get_app_handle("other")
    return [await other.crowd.remote(0.02) for _ in range(calls)]


def test_max_ongoing_requests_holds_across_the_link_and_serves_router(urls):
    by_serve = []
    thread = threading.Thread(target=lambda: by_serve.extend(run(urls[1], crowd_by_serve, 5)))
    thread.start()
    on_link = []
    while thread.is_alive():
        on_link += run(urls[0], crowd, 10)
    assert len(by_serve) == 5
    assert max(on_link + by_serve) == 2


async def read_slowly(front, tag):
    items = front.leaf.options(stream=True).flood.remote(tag, 400, 100_000)
    await patterns.has_seen(front.leaf, tag, "item", 40)
    await asyncio.sleep(0.5)  # in which it must not run on
    ahead = len(await front.leaf.seen.remote(tag))
    return ahead, sum([len(item) async for item in items])


def test_a_stream_waits_for_its_reader(linked, tag):
    ahead, size = run(linked, read_slowly, tag)
    assert ahead < 70
    assert size == 400 * 100_000


async def read_side_by_side(front, tag):
    """Three streams of 10 MB, and two slots."""
    other = (await other_app(front)).options(stream=True)
    streams = [other.flood.remote(tag, 100, 100_000) for _ in range(3)]
    return sum([len(await anext(stream)) for _ in range(100) for stream in streams])


def test_a_requests_unread_streams_do_not_keep_its_next_call_waiting(linked, tag):
    assert run(linked, read_side_by_side, tag) == 300 * 100_000


async def pending_reference(front, tag):
    ref = await front.leaf.hold.remote(tag)._to_object_ref()
    ready, _ = await asyncio.to_thread(ray.wait, [ref], timeout=0)
    await front.leaf.open.remote(tag)
    return ready, await front.leaf.echo.remote(tag, ref)


def test_a_reference_exists_before_its_result(linked, tag):
    assert run(linked, pending_reference, tag) == ([], tag)


async def name_many_methods(front):
    handle = front.leaf.options(multiplexed_model_id="a")
    names = [f"method{number}" for number in range(500)] * 2
    options = [getattr(handle, name).handle_options for name in names]
    assert [(each.method_name, each.multiplexed_model_id) for each in options] == [
        (name, "a") for name in names
    ]
    return len(vars(handle)), handle.method0 is handle.method0


def test_a_handle_remembers_only_a_few_of_its_methods(linked):
    assert run(linked, name_many_methods) == (64, True)


async def block_the_loop(front):
    results = []
    thread = threading.Thread(target=lambda: results.append(front.leaf.remote(1).result()))
    thread.start()
    thread.join(30)
    return results


def test_a_call_goes_on_while_the_callers_loop_is_blocked(linked):
    assert run(linked, block_the_loop) == [((1,), {})]


def test_a_callee_sees_the_grpc_context(gateway, linked):
    before = run(linked, tally_of)
    with grpc.insecure_channel(gateway.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [("application", "linked"), ("colour", "red")]
        answer = EchoStub(channel).Unary(Note(text="colour"), metadata=metadata, timeout=60)
    assert answer.text == "red"
    assert run(linked, tally_of) - before == {"carried": 1}


async def hold_below(front, tag):
    await front.middle.relay.remote(tag, "hold")


async def wait_for_event(front, tag, event):
    await patterns.has_seen(front.leaf, tag, event)


def carry_all_traffic(actor, on):
    """As `--link-handles all` does, without another bridge."""
    (client,) = (m for key, m in list(sys.modules.items()) if key.endswith(".handles.client"))
    original = vars(client).setdefault("original_check", client.came_through_a_gateway)
    client.came_through_a_gateway = (lambda: True) if on else original


@pytest.fixture(params=["gateway", "proxy"])
def leave(request, cluster, linked):
    """Sends a program each way in turn, and hangs up once `wait` has returned."""
    url = linked if request.param == "gateway" else f"{cluster.proxy_url}/linked"
    replicas = cluster.replicas("linked") if request.param == "proxy" else []

    async def send(program, *arguments, wait):
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            body = ray.cloudpickle.dumps((program, arguments))
            sending = asyncio.create_task(client.put(url, content=body))
            await asyncio.to_thread(wait)
            sending.cancel()

    for replica in replicas:
        cluster.in_replica(replica, carry_all_traffic, True)
    yield lambda *arguments, wait: asyncio.run(send(*arguments, wait=wait))
    for replica in replicas:
        cluster.in_replica(replica, carry_all_traffic, False)


def test_a_client_that_leaves_cancels_the_whole_chain(linked, leave, tag):
    leave(hold_below, tag, wait=lambda: run(linked, wait_for_event, tag, "held"))
    run(linked, wait_for_event, tag, "cancelled")


async def call_after_computing(front, tag, folder):
    """The middleware runs the handler in a task of its own, which is cancelled a little later."""

    async def handler(scope, receive, send):
        (folder / "computing").touch()
        while not (folder / "left").exists():
            time.sleep(0.01)
        time.sleep(0.5)  # for the cancellation to reach this replica
        await asyncio.sleep(0)
        awaited, _unawaited = (front.leaf.hold.remote(f"{tag}-{n}") for n in (1, 2))
        time.sleep(0.3)  # for both calls to leave the queue
        try:
            await awaited
        finally:
            front.leaf.hold.remote(f"{tag}-clean-up")

    middleware = BaseHTTPMiddleware(handler, lambda request, call_next: call_next(request))
    await middleware({"type": "http"}, asyncio.Event().wait, None)


async def open_and_wait(front, tag):
    await patterns.has_seen(front.leaf, tag, "held")
    await front.leaf.open.remote(tag)
    await patterns.has_seen(front.leaf, tag, "released")


def test_a_call_that_a_task_makes_before_its_cancellation_arrives_is_cancelled(
    linked, leave, tag, tmp_path
):
    leave(
        call_after_computing,
        tag,
        tmp_path,
        wait=lambda: eventually((tmp_path / "computing").exists),
    )
    (tmp_path / "left").touch()
    for number in (1, 2):
        run(linked, wait_for_event, f"{tag}-{number}", "cancelled")
    run(linked, open_and_wait, f"{tag}-clean-up")


async def wait_for_ray(front, folder):
    def sleep(name):
        (folder / f"{name} started").touch()
        try:
            for _ in range(6000):
                time.sleep(0.01)
        except KeyboardInterrupt:
            (folder / f"{name} cancelled").touch()

    class Sleeper:
        async def sleep(self, name):
            (folder / f"{name} started").touch()
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                (folder / f"{name} cancelled").touch()

    remote = ray.remote(num_cpus=0)
    await remote(lambda: None).remote()  # Ray has forgotten this one when the client leaves.
    front.sleeper = remote(Sleeper).remote()
    refs = remote(sleep).remote("task"), front.sleeper.sleep.remote("actor")
    await asyncio.gather(*refs)


def test_a_client_that_leaves_cancels_plain_tasks_and_actor_calls(leave, tmp_path):
    def both_have(event):
        return eventually(lambda: len(list(tmp_path.glob(f"* {event}"))) == 2)

    leave(wait_for_ray, tmp_path, wait=lambda: both_have("started"))
    both_have("cancelled")


async def call_with_a_fault(front, tag, module, owner, name):
    handle = front.leaf
    (shipped,) = (m for key, m in list(sys.modules.items()) if key.endswith(module))
    before = tally()
    with mock.patch.object(getattr(shipped, owner), name, side_effect=TypeError("a fault")):
        answer = await asyncio.wait_for(handle.echo.remote(tag, 7), 30)
    return answer, await handle.seen.remote(tag), (tally() - before)["unsupported"] > 0


@pytest.mark.parametrize(
    "part",
    [
        (".handles.outgoing", "Arguments", "_encode"),
        (".handles.outgoing", "Arguments", "join"),
        (".handles.client", "HandleClient", "callee"),
        (".handles.client", "HandleClient", "send"),
        (".handles.router", "ServeRouter", "replica_list"),
        (".handles.router", "HandleRequest", "trace"),
    ],
    ids=lambda part: part[2],
)
def test_a_fault_of_ours_before_a_call_is_sent_gives_it_to_serve(linked, tag, part):
    assert run(linked, call_with_a_fault, tag, *part) == (7, ["echo"], True)


async def cancel_one_sibling(front, tag):
    """Both reach the middle through Serve's router, so that they share one internal id."""
    tags, by_serve = [f"{tag}-a", f"{tag}-b"], ray.put("hold")
    first, second = (front.middle.relay.remote(name, by_serve) for name in tags)
    for name in tags:
        await patterns.has_seen(front.leaf, name, "held")
    first.cancel()
    await patterns.has_seen(front.leaf, tags[0], "cancelled")
    await front.leaf.open.remote(tags[1])
    return await second


def test_cancelling_a_call_spares_the_children_of_its_sibling(linked, tag):
    assert run(linked, cancel_one_sibling, tag) == f"{tag}-b"


# The entry's secret


class Mark:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


async def open_handle_call(port, key, pickled):
    channel = await dial("127.0.0.1", port, [key], blocks.MAX_LINK_BLOCK, require_tls=False)
    ended = asyncio.get_running_loop().create_future()

    def on_frame(array):
        if type(frame := frames.decode(array)) is frames.Reply and frame.end:
            ended.set_result(frame)

    channel.start(on_frame, lambda: None)
    details = frames.HandleDetails(pickled, False)
    head = frames.RequestHead("echo", "", "", "", "", (), None, None, *[""] * 4, b"", b"", details)
    channel.send(frames.encode(frames.Open(1, False, "handle", head, b"", False)))
    try:
        return await asyncio.wait_for(ended, 30)
    finally:
        channel.close()


def test_no_key_of_a_gateway_opens_the_entry_that_unpickles(
    cluster, bridge, gateway, linked, tmp_path
):
    leaf = next(r for r in cluster.replicas("linked") if r["deployment"] == "Leaf")
    port, secret, _ = cluster.in_replica(leaf, getattr, "_gateway_handle_endpoint")
    mark = tmp_path / "unpickled"

    pickled = pickle.dumps({"request_id": "id", "internal_request_id": Mark(str(mark))})
    for key in (TOKEN.encode(), bridge_key(TOKEN)):
        with pytest.raises(HandshakeError):
            asyncio.run(open_handle_call(port, key, pickled))
    reply = asyncio.run(open_handle_call(port, link_key(TOKEN, leaf["replica_id"]), pickled))
    assert reply.end[1]
    assert not reply.data
    assert not mark.exists()
    status = httpx.get(f"{gateway.admin_url}/status", trust_env=False).text
    assert secret not in status + gateway.log + bridge.log

    # The same frame with the right key, so that the checks above could have failed.
    asyncio.run(open_handle_call(port, link_key(secret, leaf["replica_id"]), pickled))
    assert mark.exists()
