"""Sessions stay with their replicas. Real agents serve them, behind one worker or two."""

import contextlib
import itertools
import re
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from gateway.config.schema import App
from gateway.control.records import REPLICA
from tests.unit.agent.replica import replica_of, turns, until
from tests.unit.rig import Plane, add_replica, key, on_uvloop

MCP = "mcp-session-id"


def notebook(name, header, seen):
    """Issues ids that mean nothing to other replicas. /wait holds its slot, and /listen streams."""
    numbers = itertools.count()

    async def app(scope, receive, send):
        given = dict(scope["headers"]).get(header.encode())
        seen.append((name, given))
        headers = [(header.title().encode(), given or b"%s-%d" % (name.encode(), next(numbers)))]
        if scope["path"].endswith("/listen"):
            headers.append((b"content-type", b"text/event-stream"))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        stays = scope["path"].endswith(("/listen", "/wait"))
        await send({"type": "http.response.body", "body": name.encode(), "more_body": stays})
        while stays and (await receive())["type"] != "http.disconnect":
            pass

    return app


@contextlib.asynccontextmanager
async def serving(config=None, header=MCP, places=(("a", "app"), ("b", "app")), slots=1):
    apps, seen = ("app", "other"), []
    planes = [Plane(config, apps), Plane(config, apps)]
    async with contextlib.AsyncExitStack() as stack:
        replicas = {}
        for name, app in places:
            serve = replica_of(notebook(name, header, seen), slots, name=f"replica-{name}")
            replicas[name] = await stack.enter_async_context(serve)
            for plane in planes:
                add_replica(plane, replicas[name], app)
        for plane in planes:
            stack.push_async_callback(plane.close)
        yield SimpleNamespace(plane=planes[0], second=planes[1], replicas=replicas, seen=seen)


def begin(plane, path="/app", method="POST", **headers):
    pairs = [(name.replace("_", "-").encode(), value) for name, value in headers.items()]
    client = plane.open(path, method, pairs)
    client.stream.on_request_body(b"", True)
    client.stream.start()
    return client


async def call(*arguments, **options):
    client = begin(*arguments, **options)
    await until(lambda: client.status)
    return client


def issued(client, header=MCP):
    return client.headers[header.title().encode()]


def drop(plane, name):
    plane.change([(REPLICA, f"replica-{name}", None)])


@pytest.mark.parametrize("header", [MCP, "x-cart"])
@on_uvloop
async def test_any_worker_finds_the_replica_which_sees_its_own_id(header):
    config = None if header == MCP else {"apps": {"app": {"sticky": {"header": "X-Cart"}}}}
    async with serving(config, header) as rig:
        first = await call(rig.plane)
        session, home = issued(first, header), first.body
        assert b"replica" not in session and b"127.0.0.1" not in session
        for plane in [rig.plane, rig.second] * 10:
            later = await call(plane, **{header: session})
            assert (later.body, issued(later, header)) == (home, session)
        assert set(rig.seen[1:]) == {(home.decode(), home + b"-0")}


@on_uvloop
async def test_a_session_waits_for_its_replica_and_others_pass_it():
    async with serving() as rig:
        busy = await call(rig.plane, "/app/wait")
        waiting = [begin(p, mcp_session_id=issued(busy)) for p in (rig.plane, rig.second)]
        for plane in (rig.plane, rig.second):
            assert (await call(plane)).body != busy.body
        assert [client.status for client in waiting] == [None, None]
        busy.stream.on_client_gone()
        await until(lambda: all(client.body == busy.body for client in waiting))


@on_uvloop
async def test_a_session_ends_with_its_replica():
    async with serving() as rig:
        busy = await call(rig.plane, "/app/wait")
        waiting = begin(rig.plane, mcp_session_id=issued(busy))
        drop(rig.plane, busy.body.decode())
        later = await call(rig.plane, mcp_session_id=issued(busy))
        assert (waiting.status, later.status) == (404, 404)
        assert b"Start a new one" in later.body and len(rig.seen) == 1


@on_uvloop
async def test_a_worker_that_has_not_heard_of_the_replica_yet_waits_for_the_table():
    async with serving() as rig:
        first = await call(rig.plane)
        drop(rig.second, first.body.decode())
        later = begin(rig.second, mcp_session_id=issued(first))
        await turns()
        add_replica(rig.second, rig.replicas[first.body.decode()])
        await until(lambda: later.body == first.body)


@on_uvloop
async def test_another_applications_id_reaches_nobody_and_an_untagged_one_passes():
    async with serving(places=[("a", "app"), ("b", "other")]) as rig:
        foreign = issued(await call(rig.plane, "/other"))
        assert (await call(rig.plane, mcp_session_id=foreign)).status == 404
        await call(rig.plane, mcp_session_id=b"from-serves-proxy")
        assert rig.seen == [("b", None), ("a", b"from-serves-proxy")]


@on_uvloop
async def test_a_session_stays_on_its_side_of_a_split_if_its_caller_may_go_there():
    config = {
        "keys": [key("all"), key("narrow", apps=["app"])],
        "apps": {"app": {"split": {"app": 50, "other": 50}}},
    }
    async with serving(config, places=[("a", "app"), ("b", "other")]) as rig:
        sessions = {}
        while len(sessions) < 2:
            first = await call(rig.plane, authorization=b"Bearer all")
            sessions[first.body] = issued(first)
        for home, session in [*sessions.items()] * 10:
            later = await call(rig.second, mcp_session_id=session, authorization=b"Bearer all")
            assert later.body == home
        stolen = await call(
            rig.plane, mcp_session_id=sessions[b"b"], authorization=b"Bearer narrow"
        )
        assert stolen.status == 404


@on_uvloop
async def test_a_mirror_gets_a_sessions_requests():
    config = {"apps": {"app": {"mirror": {"other": 100}}}}
    async with serving(config, places=[("a", "app"), ("b", "other")]) as rig:
        await call(rig.plane, mcp_session_id=issued(await call(rig.plane)))
        await until(lambda: ("b", b"a-0") in rig.seen)


@on_uvloop
async def test_the_request_that_begins_a_session_is_not_cancelled_when_its_client_leaves():
    heard = []

    async def app(scope, receive, send):
        await receive()
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(MCP.encode(), b"1")]}
        )
        await send({"type": "http.response.body", "body": b"result", "more_body": True})
        heard.append((await receive())["type"])

    plane = Plane()
    async with replica_of(app) as replica:
        add_replica(plane, replica)
        (await call(plane)).stream.on_client_gone()
        await until(lambda: replica.slots.load == 0)
        assert heard == ["http.disconnect"]
        await plane.close()


@on_uvloop
async def test_idle_streams_hold_no_slot():
    async with serving(places=[("a", "app")]) as rig:
        session, slots = issued(await call(rig.plane)), rig.replicas["a"].slots
        planes = [rig.plane, rig.second] * 3
        streams = [await call(p, "/app/listen", "GET", mcp_session_id=session) for p in planes]
        assert (await call(rig.plane, mcp_session_id=session)).status == 200
        # Any other open response keeps its slot.
        busy = await call(rig.plane, "/app/wait", "GET", mcp_session_id=session)
        for stream in streams:
            stream.stream.on_client_gone()
        await until(lambda: sum(len(p.calls) for p in rig.replicas["a"].agent.peers) == 1)
        await turns()
        assert (slots.load, rig.plane.pool.replicas["replica-a"].inflight) == (1, 1)
        busy.stream.on_client_gone()
        await until(lambda: slots.load == 0)


@on_uvloop
async def test_a_cookie_is_set_once_and_replaced_when_its_replica_goes():
    async with serving({"apps": {"app": {"sticky": {"cookie": "replica"}}}}, "x-unused") as rig:
        first = await call(rig.plane, "/app/wait")
        cookie, attributes = first.headers[b"set-cookie"].split(b"; ", 1)
        assert re.fullmatch(b"replica=[0-9a-f]{16}", cookie)
        assert attributes == b"Path=/app; HttpOnly; SameSite=Lax"
        first.stream.on_client_gone()
        for _ in range(10):
            later = await call(rig.second, cookie=b"a=b; replica=0123456789abcdef; " + cookie)
            assert later.body == first.body and b"set-cookie" not in later.headers

        await call(rig.plane, "/app/wait", cookie=cookie)
        waiting = begin(rig.plane, cookie=cookie)
        drop(rig.plane, first.body.decode())
        for moved in (await call(rig.plane, cookie=cookie), waiting):
            assert moved.status == 200 and moved.body != first.body
            assert not moved.headers[b"set-cookie"].startswith(cookie)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"sticky": {}}, "either header or cookie"),
        ({"sticky": {"cookie": "a b"}}, "cookie's name"),
        ({"sticky": {"cookie": "a"}, "via": "proxy"}, "needs the link"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(entry, message):
    with pytest.raises(ValidationError, match=message):
        App.model_validate(entry)
