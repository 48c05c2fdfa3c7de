"""A guard judges what the application will get: the same path, the real address, one caller."""

import asyncio
import contextlib
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from gateway.base.request import GRPC, HTTP, WEBSOCKET, Request
from gateway.config.schema import Config
from gateway.control.records import AppRecord, ClusterOptions, RoutePattern, Snapshot
from gateway.filters.auth.authentication import BURST
from gateway.plugin import Plugin, Response
from gateway.supervisor.config_warnings import guard_warnings
from tests.unit.llm.rig import serving
from tests.unit.rig import ADMITTED, TRICKLE, Client, Plane, decided, key, on_uvloop, stack

CLOSED = ("/files/private", "/v1/embeddings")
SITE = "https://app.example.com"
every_protocol = pytest.mark.parametrize("protocol", [HTTP, WEBSOCKET, GRPC])
both_guards = pytest.mark.parametrize("guard", ["forward_auth", "filters"])


def is_closed(path):
    return path.startswith(CLOSED) or path in ("/admin", "/files/x.txt")


class ByPath(Plugin):
    async def on_request(self, request):
        return Response(403) if is_closed(request.path) else None


class Witness(Plugin):
    def on_request(self, request):
        request.headers["x-client"] = str(request.client)
        request.headers["x-model"] = request.headers.get("serve_multiplexed_model_id", "")


def plugin(kind):
    return {"filters": [{"use": f"{__name__}:{kind.__name__}"}]}


@contextlib.asynccontextmanager
async def service():
    """An authentication service with the rules of `ByPath`, and the settings for either guard."""
    questions = []

    async def check(request):
        questions.append(request.headers)
        path = request.headers["x-forwarded-uri"].removeprefix("/app")
        return web.Response(status=403 if is_closed(path) else 200)

    runner = web.ServerRunner(web.Server(check))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    asks = {"forward_auth": {"url": f"http://127.0.0.1:{runner.addresses[0][1]}/"}}
    try:
        yield SimpleNamespace(questions=questions, forward_auth=asks, filters=plugin(ByPath))
    finally:
        await runner.cleanup()


@pytest.fixture
def site(tmp_path):
    for name in ("private", "public"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x").write_text(name)
    (tmp_path / "x.txt").write_text("private")
    routes = [
        Route("/users/{name}/", lambda _: PlainTextResponse("public")),
        Mount("/files", StaticFiles(directory=tmp_path)),
        Route("/admin", lambda _: PlainTextResponse("private")),
        Route("/client", lambda request: JSONResponse([request.client.host, request.url.scheme])),
    ]
    return Starlette(routes=routes)


async def get(served, path, headers=None):
    """Sends the path as it is written."""
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=50) as http:
        url = f"http://127.0.0.1:{served.target.port}/"
        return await http.get(url, headers=headers, extensions={"target": path.encode()})


def send(plane, *headers, protocol=HTTP, peer="127.0.0.1", path="/app"):
    pairs = [tuple(part.encode() for part in line.split(": ")) for line in headers]
    method = "/test.Echo/Unary" if protocol == GRPC else "GET"
    client = Client()
    client.request = Request(
        protocol, method, path.encode(), b"", pairs, "1.1", "http", (peer, 1), None
    )
    client.stream = plane.handle(client.request, client)
    return client


def verdict(*arguments, **options):
    client = send(*arguments, **options)
    client.stream.on_client_gone()
    return client.failure.http_status if client.failure else client.status or ADMITTED


# The path

OTHER_SPELLINGS = [
    "/app/files//private/x",
    "/app/files/%2Fprivate/x",
    "/app/files/./private/x",
    "/app/files/public/../private/x",
    "/app/files/public/%2e%2E/private/x",
    "/app/files/public%2F..%2Fprivate/x",
]


@both_guards
@pytest.mark.parametrize("via", ["link", "proxy"])
@on_uvloop
async def test_no_spelling_of_a_path_gets_round_a_rule(site, guard, via):
    async with service() as guards:
        config = {"apps": {"app": getattr(guards, guard)}}
        async with stack(config=config, via=via, app=site) as served:
            for path in (*OTHER_SPELLINGS, "/app/admin%0A", "/app/files/public/..;/private/x"):
                assert (await get(served, path)).status_code == 400, path
            for path in ("/app/files/private/x", "/app/files/%70rivate%2Fx", "/app/admin"):
                assert (await get(served, path)).status_code == 403, path
            for path in ("/app/files/public/x", "/app/files/public%2Fx?next=http://a/../b"):
                assert (await get(served, path)).text == "public", path


@both_guards
@on_uvloop
async def test_a_final_slash_does_not_get_round_the_rule_for_a_file(site, guard):
    async with service() as guards:
        config = {"apps": {"app": getattr(guards, guard)}}
        async with stack(config=config, app=site) as served:
            patterns = (RoutePattern(("GET",), "/users/{name}/"), RoutePattern(None, "/files"))
            record = AppRecord("/app", "Model", patterns=patterns)
            served.plane.change(Snapshot(None, apps={"app": record}).changes_since())
            refusal = 403 if guard == "forward_auth" else 400
            for path in ("/app/files/x.txt/", "/app/files/x.txt%2F"):
                assert (await get(served, path)).status_code == refusal, path
            assert (await get(served, "/app/users/ada@example.com/")).text == "public"


@pytest.mark.parametrize("settings", [{}, plugin(Witness)], ids=["no guard", "headers only"])
@on_uvloop
async def test_every_spelling_is_served_where_nothing_judges_paths(site, settings):
    async with stack(config={"apps": {"app": settings}}, app=site) as served:
        for path in OTHER_SPELLINGS:
            assert (await get(served, path)).text == "private", path


@both_guards
@pytest.mark.parametrize("protocol", [HTTP, WEBSOCKET])
@on_uvloop
async def test_a_split_does_not_take_an_ambiguous_path_past_its_targets_guard(guard, protocol):
    async with service() as guards:
        apps = {"old": {"split": {"app": 100}}, "app": getattr(guards, guard)}
        plane = Plane({"apps": apps}, ("old", "app"))
        for path, expected in (("/old/files//private", 400), ("/old/files/x", ADMITTED)):
            assert await decided(send(plane, protocol=protocol, path=path)) == expected
        await plane.close()


@both_guards
@on_uvloop
async def test_a_guard_judges_the_model_route_that_the_gateway_serves(guard):
    async with (
        service() as guards,
        serving({"app": ["small"]}, apps={"app": getattr(guards, guard)}) as rig,
    ):
        for path in ("/app/V1/Embeddings", "/app/v1%5Cembeddings", "/V1/Embeddings"):
            assert (await rig.http.post(path, json={"input": "a"})).status_code == 403, path
        assert (await rig.ask("small", "/V1/chat/completions/", "/app")).is_success


@on_uvloop
async def test_a_splits_source_judges_the_model_route_that_its_target_serves():
    apps = {"front": {"split": {"app": 100}, **plugin(ByPath)}}
    async with serving({"front": [], "app": ["small"]}, apps=apps) as rig:
        assert (await rig.http.post("/front/V1/Embeddings", json={"input": "a"})).status_code == 403


@on_uvloop
async def test_an_applications_own_spelling_of_a_model_route_stays():
    apps = {
        "*": plugin(ByPath),
        "web": {"split": {"web": 100}},
        "app": {"openai": "ingress"},
    }
    async with serving({"web": [], "app": ["small"]}, apps=apps) as rig:
        rig.set_app("app", patterns=(RoutePattern(("GET",), "/v1/models/"),))
        for path in (paths := ["/web/v1/models/", "/app/v1/models/"]):
            await rig.http.get(path)
        assert rig.ingress_paths == paths


# The address


@every_protocol
@pytest.mark.parametrize(
    ("believed", "peer", "claim", "expected"),
    [
        (None, "127.0.0.1", "10.1.1.1", 403),
        (None, "::1", "10.1.1.1", ADMITTED),
        (None, "::1", "203.0.113.9", 403),
        ("*", "203.0.113.9", "10.1.1.1", 403),
        ("*", "10.0.0.5", "10.1.1.1", ADMITTED),
        ("*", "10.0.0.5", "10.1.1.1, 203.0.113.9", 403),
    ],
)
@on_uvloop
async def test_an_unverified_address_can_only_take_rights_away(
    protocol, believed, peer, claim, expected
):
    plane = Plane({"apps": {"app": {"allow": ["10.0.0.0/8", "::1"]}}})
    plane.change(Snapshot(ClusterOptions(forwarded_allow_ips=believed)).changes_since())
    assert verdict(plane, f"x-forwarded-for: {claim}", protocol=protocol, peer=peer) == expected


@pytest.mark.parametrize("engine", ["uvloop", "asgi"])
@pytest.mark.parametrize(
    ("proxies", "status"),
    [({}, 403), ({"trusted_proxies": []}, 403), ({"trusted_proxies": ["127.0.0.1"]}, 200)],
)
@on_uvloop
async def test_only_trusted_proxies_let_a_forwarded_address_in(site, engine, proxies, status):
    config = {"apps": {"app": {"allow": ["10.0.0.0/8"]}}, **proxies}
    async with stack(engine, config, app=site) as served:
        response = await get(served, "/app/client", {"x-forwarded-for": "10.1.1.1"})
        assert response.status_code == status


@every_protocol
@on_uvloop
async def test_a_changing_address_escapes_no_limit(protocol):
    def verdicts(plane, count):
        return [
            verdict(plane, f"x-forwarded-for: 10.0.0.{n}", f"x-api-key: {n}", protocol=protocol)
            for n in range(count)
        ]

    limited = Plane({"apps": {"app": {"per_address": {"requests_per_second": TRICKLE}}}})
    assert verdicts(limited, 2) == [ADMITTED, 429]
    assert set(verdicts(Plane({"keys": [key("right")]}), 3 * BURST)) == {401, 429}


@every_protocol
@pytest.mark.parametrize(
    ("proxies", "address", "scheme"),
    [({}, "127.0.0.1", "http"), ({"trusted_proxies": ["127.0.0.1"]}, "10.1.1.1", "https")],
)
@on_uvloop
async def test_guards_are_told_only_a_verified_address(protocol, proxies, address, scheme):
    claims = ("x-forwarded-for: 10.1.1.1", "x-forwarded-proto: https", "x-forwarded-host: claimed")
    async with service() as guards:
        plane = Plane({"apps": {"app": guards.forward_auth | plugin(Witness)}, **proxies})
        client = send(plane, *claims, "x_real_ip: claimed", protocol=protocol)
        assert await decided(client) == ADMITTED
        await plane.close()
    (question,) = guards.questions
    assert question.getall("x-forwarded-for") == question.getall("x-real-ip") == [address]
    assert question.getall("x-forwarded-proto") == [scheme]
    assert "claimed" not in question.values()
    assert client.request.header(b"x-client") == address.encode()


@pytest.mark.parametrize("via", ["link", "proxy"])
@on_uvloop
async def test_the_applications_client_stays_as_in_serve(site, via):
    config = {"apps": {"app": {"allow": ["127.0.0.1", "10.0.0.0/8"]}}}
    claims = {"x-forwarded-for": "10.1.1.1", "x-forwarded-proto": "https"}
    async with stack(config=config, via=via, app=site) as served:
        assert (await get(served, "/app/client", claims)).json() == ["10.1.1.1", "https"]


def test_a_warning_says_that_serves_proxies_are_not_the_guards():
    apps, options = {"app": {"allow": ["10.0.0.0/8"]}}, ClusterOptions(forwarded_allow_ips="*")
    (warning,) = guard_warnings(Config(apps=apps), options)
    assert "set trusted_proxies" in warning
    assert not list(guard_warnings(Config(apps=apps, trusted_proxies=[]), options))


# The caller, and what it asks for


@pytest.mark.parametrize("first", [[], ["serve_multiplexed_model_id: small"]], ids=["one", "two"])
@on_uvloop
async def test_guards_see_the_one_model_id_that_counts(first):
    async with service() as guards:
        plane = Plane({"apps": {"app": guards.forward_auth | plugin(Witness)}})
        client = send(plane, *first, "serve-multiplexed_model-id: large")
        assert await decided(client) == ADMITTED
        await plane.close()
    for name in ("serve_multiplexed_model_id", "serve-multiplexed-model-id"):
        assert guards.questions[0].getall(name) == ["large"]
    assert (client.request.header(b"x-model"), client.request.model_id) == (b"large", "large")


@on_uvloop
async def test_the_service_is_told_which_application_gets_a_grpc_call():
    async with service() as guards:
        apps = {"old": {"split": {"app": 100}}, "app": guards.forward_auth}
        plane = Plane({"apps": apps}, ("old", "app"))
        for names in (["old"], ["old", "app"]):
            await decided(send(plane, *(f"application: {name}" for name in names), protocol=GRPC))
        await plane.close()
    assert [question.getall("application") for question in guards.questions] == [["app"]] * 2


@on_uvloop
async def test_the_service_is_not_asked_about_two_credentials():
    async with service() as guards:
        plane = Plane({"apps": {"app": guards.forward_auth}})
        assert await decided(send(plane, "authorization: ada", "authorization: root")) == 400
        assert await decided(send(plane, "authorization: ada")) == ADMITTED
        await plane.close()


@pytest.mark.parametrize(
    ("protocol", "path", "marks", "counts"),
    [
        (HTTP, "/app", [], True),
        (HTTP, "/app", ["sec-fetch-site: same-origin"], True),
        (HTTP, "/app", ["sec-fetch-site: cross-site", "sec-fetch-dest: document"], True),
        (HTTP, "/app", ["sec-fetch-site: cross-site", "origin: https://other.example"], False),
        (WEBSOCKET, "/app", ["origin: http://gateway.example"], True),
        (WEBSOCKET, "/app", ["origin: https://other.example"], False),
        (HTTP, "/old", ["sec-fetch-site: same-site", f"origin: {SITE}"], True),
    ],
)
@on_uvloop
async def test_another_site_cannot_use_the_users_session(protocol, path, marks, counts):
    async with service() as guards:
        source = {"split": {"app": 100}, "cors": {"origins": [SITE], "credentials": True}}
        plane = Plane({"apps": {"old": source, "app": guards.forward_auth}}, ("old", "app"))
        headers = ("host: gateway.example", "cookie: session=ada", *marks)
        await decided(send(plane, *headers, protocol=protocol, path=path))
        await plane.close()
    assert ("cookie" in guards.questions[0]) == counts


@every_protocol
@on_uvloop
async def test_a_mirror_gets_only_the_requests_of_callers_that_may_use_it(protocol):
    keys = [key("source", apps=["app"]), key("both")]
    plane = Plane({"keys": keys, "apps": {"app": {"mirror": {"shadow": 100}}}}, ("app", "shadow"))
    for name, copies in (("source", 0), ("both", 1)):
        send(plane, f"x-api-key: {name}", "application: app", protocol=protocol).stream.start()
        await asyncio.sleep(0)
        assert plane.table.pool("shadow", "Model").queue.size == copies
