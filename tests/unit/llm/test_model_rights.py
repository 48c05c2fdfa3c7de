"""A caller's `models` hold however a model is named, and no error names a hidden one."""

import json

import pytest
import websockets

from gateway.base.request import GRPC
from gateway.llm.body import SMALL
from gateway.plugin import Plugin
from tests.unit.llm.rig import APIS, CHAT, HELLO, Server, key, serving
from tests.unit.llm.test_root import found
from tests.unit.rig import on_uvloop

MODELS = {"app": ["small", "large"]}
KEYS = [key("some", models=["small"]), key("every", models=["small", "large"])]
SOME = {"x-api-key": "some"}


class AsksForLarge(Plugin):
    def on_request(self, request):
        request.headers["serve_multiplexed_model_id"] = "large"


@pytest.fixture(autouse=True)
def ingress_accepts_websockets(monkeypatch):
    for_http = Server.ingress

    async def ingress(self, scope, receive, send):
        if scope["type"] == "http":
            await for_http(self, scope, receive, send)
        else:
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.close"})

    monkeypatch.setattr(Server, "ingress", ingress)


async def handshake(rig, path, name):
    url = rig.url.replace("http", "ws") + path
    try:
        async with websockets.connect(url, additional_headers={"x-api-key": name}, proxy=None):
            return 101
    except websockets.InvalidStatus as refusal:
        return refusal.response.status_code


@pytest.mark.parametrize("canary", [False, True], ids=["directly", "through a split"])
@on_uvloop
async def test_a_callers_models_hold_in_every_protocol(canary):
    apps = {"app": {"split": {"next": 100}}} if canary else {}
    async with serving(MODELS | {"next": []}, keys=KEYS, apps=apps) as rig:
        for path in ("/app/v1/realtime?model=large", "/app/v1/realtime", "/app/socket"):
            assert await handshake(rig, path, "some") == 403
            assert await handshake(rig, path, "every") == 101
        for path in ("/app/v1/realtime?model=large", "/app/invocations"):
            assert (await rig.http.post(path, headers=SOME)).status_code == 403
        for name, is_refused in ((b"some", True), (b"every", False)):
            metadata = [(b"application", b"app"), (b"x-api-key", name)]
            call = rig.plane.open(method="/test.Model/Chat", headers=metadata, protocol=GRPC)
            call.stream.on_client_gone()
            assert (call.failure and call.failure.http_status) == (403 if is_refused else None)
        assert rig.ingress_paths == []
        rig.own_routes.add("/page")
        assert (await rig.http.get("/app/page", headers=SOME)).json() == "mine"


@pytest.mark.parametrize("prefix", ["", "/app"])
@on_uvloop
async def test_a_header_or_a_query_cannot_name_another_model(prefix):
    async with serving(MODELS, keys=KEYS, apps={"app": {"openai": "ingress"}}) as rig:
        for name in ("serve_multiplexed_model_id", "serve-multiplexed-model-id"):
            for model, status in (("large:tuned", 403), ("small:tuned", 200)):
                response = await rig.ask("small", CHAT, prefix, "some", {name: model})
                assert response.status_code == status
        query = "?model=small&m%6Fdel=large"
        assert (await rig.ask("small", CHAT + query, prefix, "some")).status_code == 403


@on_uvloop
async def test_a_plugin_cannot_give_a_caller_another_model():
    apps = {"app": {"filters": [{"use": f"{__name__}:AsksForLarge"}]}}
    async with serving(MODELS, keys=KEYS, apps=apps) as rig:
        assert (await rig.ask("small", key="some")).status_code == 403
        assert (await rig.ask("small", key="every")).is_success


@pytest.mark.parametrize("padding", [0, SMALL], ids=["small", "large"])
@on_uvloop
async def test_a_body_cannot_name_two_models(padding):
    rest = json.dumps({"messages": HELLO, "user": "x" * padding, "metadata": {"model": "large"}})
    cases = {
        '"model": "large", "model": "small"': 400,
        '"mod\\u0065l": "large", "model": "small"': 400,
        '"model": "small", "Model": "large"': 400,
        '"model": "small", "model": "large"': 403,
        '"model": "small"': 200,
    }
    async with serving(MODELS, keys=KEYS, apps={"app": {"openai": "ingress"}}) as rig:
        for members, status in cases.items():
            response = await rig.http.post(CHAT, content=f"{{{members}, {rest[1:]}", headers=SOME)
            assert response.status_code == status, members
        assert rig.calls == [("app", "small")]


@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_no_error_names_a_model_that_the_listing_hides(api):
    models = {"open": ["small"], "guarded": ["secret-1"], "own": [], "twin": []}
    # Nothing is sent to this service, because no request gets as far as an application.
    apps = {"guarded": {"forward_auth": {"url": "http://127.0.0.1:1/"}}}
    async with serving(models, apps=apps, llm={"aliases": {"smart": ["secret-3"]}}) as rig:
        rig.set_app("own", llm=found("secret-2", "secret-3", customised=True))
        rig.set_app("twin", llm=found("secret-3", customised=True))
        assert await rig.listed() == ["small"]
        for model, status in ((None, 400), ("smart", 500), ("unknown", 404)):
            response = await rig.ask(model, api)
            assert response.status_code == status and "secret" not in response.text
