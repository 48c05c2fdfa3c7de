"""One base URL for every model, and who may use which."""

import asyncio

import pytest

from gateway.config.schema import Config
from gateway.control.records import AppRecord, DiscoveredModel, LlmApp, RoutePattern, Snapshot
from gateway.llm.catalog import problems
from gateway.telemetry import metrics
from tests.support.conversations import CONVERSATIONS, anthropic_sdk
from tests.unit.llm.rig import APIS, CHAT, HELLO, MESSAGES, MODELS, RESPONSES, key, serving
from tests.unit.rig import on_uvloop


def found(*ids, **fields):
    """What the bridge says of a ray.serve.llm application."""
    models = tuple(DiscoveredModel(id, "Model", False, {"id": id}) for id in ids)
    return LlmApp(models, **{"customised": False, **fields})


def warnings(apps, /, **config):
    records = {app: AppRecord(f"/{app}", "Model", llm=llm) for app, llm in apps.items()}
    found = problems(Config(**config), Snapshot(apps=records))
    return [line for line in found if "needs Model" not in line]


@pytest.mark.parametrize("streams", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("mode", ["auto", "ingress"])
@pytest.mark.parametrize("converse", CONVERSATIONS)
@on_uvloop
async def test_the_sdks_hold_a_conversation_with_tools(converse, mode, streams):
    async with serving(apps={"two": {"openai": mode}}) as rig:
        rig.set_app("two", patterns=(RoutePattern(("POST",), CHAT),))
        await asyncio.to_thread(converse, rig.url, "large", streams)
        assert rig.calls == [("two", "large")] * 2
        assert rig.ingress_paths == [f"/two{CHAT}"] * 2 * (mode == "ingress")
        assert rig.counted(metrics.CALLER_TOKENS) == {
            ("two", "large", "", kind): count
            for kind, count in {"input": 80, "output": 18, "cached": 32}.items()
        }


@on_uvloop
async def test_the_model_chooses_the_application():
    async with serving() as rig:
        for model in ("small", "large", "tiny"):
            assert (await rig.ask(model)).json()["model"] == model
        assert rig.calls == [("one", "small"), ("two", "large"), ("one", "tiny")]
        assert (await rig.ask("large", prefix="/one")).status_code == 404
        assert (await rig.ask("nobody")).status_code == 404
        assert (await rig.ask(None)).status_code == 400
        assert await rig.listed() == ["large", "small", "tiny"]
        assert (await rig.http.get("/v1/models/tiny")).json()["id"] == "tiny"
        page = await asyncio.to_thread(anthropic_sdk(rig.url).models.list)
        assert sorted(model.id for model in page.data) == ["large", "small", "tiny"]


@pytest.mark.parametrize(
    ("route", "patterns"), [("/", ((("GET",), "/v1/models"),)), ("/v1", ())], ids=["/", "/v1"]
)
@on_uvloop
async def test_an_applications_own_route_takes_the_path(route, patterns):
    async with serving({"one": ["small"], "web": []}) as rig:
        rig.set_app("web", route=route, patterns=patterns)
        await rig.http.get("/v1/models")
        assert rig.ingress_paths == ["/v1/models"]


@on_uvloop
async def test_with_no_model_v1_is_a_path_like_any_other():
    async with serving({"web": []}) as rig:
        response = await rig.ask("small")
        assert response.status_code == 404 and "not found" in response.text.lower()
        assert response.headers["content-type"].startswith("text/plain")


@on_uvloop
async def test_a_caller_lists_and_reaches_only_its_models():
    keys = [key("all"), key("by-app", apps=["two"]), key("by-model", models=["small"])]
    async with serving(keys=keys) as rig:
        assert await rig.listed(key="all") == ["large", "small", "tiny"]
        assert await rig.listed(key="by-app") == ["large"]
        assert await rig.listed(key="by-model") == await rig.listed("/one", "by-model") == ["small"]
        for api in APIS:
            assert (await rig.ask("small", api)).status_code == 401
            assert (await rig.ask("small", api, key="by-app")).status_code == 404
            for prefix in ("", "/one"):
                assert (await rig.ask("tiny", api, prefix, "by-model")).status_code == 403
        assert (await rig.http.get("/v1/models")).status_code == 401
        headers = {"x-api-key": "by-model"}
        assert (await rig.http.get("/v1/models/tiny", headers=headers)).status_code == 404
        assert (await rig.http.post("/one/v1/score", headers=headers)).status_code == 403
        assert rig.calls == rig.ingress_paths == []
        assert (await rig.ask("small", key="by-model")).is_success


@on_uvloop
async def test_each_applications_rules_apply_at_the_root():
    apps = {
        "one": {"auth": "none", "max_body": 200, "cors": {"origins": ["https://a.example"]}},
        "two": {"timeout": "50ms"},
    }
    async with serving(apps=apps, keys=[key("k")]) as rig:
        assert await rig.listed() == ["small", "tiny"]
        assert (await rig.ask("small")).is_success
        assert (await rig.ask("large")).status_code == 401
        assert (await rig.ask("small", user="x" * 200)).status_code == 413
        assert (await rig.ask("small", headers={"origin": "https://b.example"})).status_code == 403
        allowed = await rig.ask("small", headers={"origin": "https://a.example"})
        assert allowed.headers.get_list("access-control-allow-origin") == ["https://a.example"]
        assert (await rig.ask("large", key="k", script={"first": 40})).status_code == 408


@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_a_customised_ingress_is_never_bypassed(api):
    async with serving({"own": []}) as rig:
        rig.set_app("own", llm=found("m", customised=True))
        assert (await rig.ask("m", api)).is_success
        assert rig.ingress_paths == [f"/own{CHAT}"]
        assert await rig.listed() == []


@pytest.mark.parametrize("api", [RESPONSES, MESSAGES])
@on_uvloop
async def test_an_ingress_that_has_the_route_keeps_it(api):
    async with serving() as rig:
        rig.own_routes.add(api)
        rig.set_app("one", patterns=(RoutePattern(("POST",), api),))
        for prefix in ("", "/one"):
            assert (await rig.ask("small", api, prefix)).json() == "mine"


@on_uvloop
async def test_an_id_that_two_applications_have_is_an_error_only_at_the_root():
    async with serving({"one": [], "two": []}) as rig:
        rig.set_app("one", llm=found("m", "other"))
        rig.set_app("two", llm=found("m"))
        response = await rig.ask("m")
        assert response.status_code == 500 and "Two models" in response.text
        assert (await rig.ask("m", prefix="/two")).is_success
        assert await rig.listed() == ["other"]
    (warning,) = warnings({"one": found("m"), "two": found("m")})
    assert warning.startswith("one and two each have a model m")


@on_uvloop
async def test_a_split_moves_only_the_models_that_its_target_has():
    apps = {"one": {"split": {"one": 0, "next": 100}}}
    async with serving({"one": [], "next": []}, apps=apps) as rig:
        rig.set_app("one", llm=found("both", "old"))
        rig.set_app("next", llm=found("both"))
        for prefix in ("", "/one"):
            for model in ("both", "old"):
                assert (await rig.ask(model, MESSAGES, prefix)).is_success
        assert rig.calls == [("next", "both"), ("one", "old")] * 2
    (warning,) = warnings({"one": found("both", "old"), "next": found("both")}, apps=apps)
    assert warning.startswith("one splits to next, which has no model old")


def test_a_warning_says_why_the_ingress_stays_in_charge():
    llm = found("m", customised=True, reason="it uses Ray's direct streaming")
    (warning,) = warnings({"one": llm})
    assert "direct streaming" in warning


@pytest.mark.parametrize("prefix", ["", "/one"])
@on_uvloop
async def test_an_unserved_route_gets_its_apis_envelope(prefix):
    async with serving() as rig:
        response = await rig.http.post(f"{prefix}/v1/files")
        assert (response.status_code, response.json()["error"]["code"]) == (404, 404)
        response = await rig.http.post(f"{prefix}/v1/messages/batches")
        assert (response.status_code, response.json()["type"]) == (404, "error")
        assert response.json()["error"]["type"] == "not_found_error"


@on_uvloop
async def test_counting_tokens_says_that_it_estimates():
    async with serving() as rig:
        count = anthropic_sdk(rig.url).messages.count_tokens
        answer = await asyncio.to_thread(count, model="small", messages=HELLO, system="x" * 395)
        assert (answer.input_tokens, answer.estimated, rig.calls) == (100, True, [])


@pytest.mark.parametrize(
    "record",
    [{}, {"patterns": ((("GET",), "/{page:path}"),)}, {"llm": found("own", "small")}],
    ids=["plain", "pages", "models"],
)
@on_uvloop
async def test_the_root_serves_on_beside_an_application_at_slash(record):
    llm = {"aliases": {"smart": ["tiny", "large"]}}
    async with serving({"site": [], **MODELS}, llm=llm) as rig:
        rig.set_app("site", route="/", **record)
        rig.scripts["tiny"] = {"fail": "raise"}
        assert (await rig.ask("smart")).json()["model"] == "large"
        assert {"large", "smart"} <= {*await rig.listed()}
        assert (await rig.ask("small")).is_success
        assert rig.calls[-1] == ("site" if "llm" in record else "one", "small")
        await rig.http.get("/other")
        assert rig.ingress_paths == ["/other"]


@on_uvloop
async def test_an_application_at_slash_keeps_the_routes_that_it_has_itself():
    patterns = ((("POST",), CHAT),)
    async with serving({"site": [], **MODELS}) as rig:
        rig.set_app("site", route="/", patterns=patterns)
        assert (await rig.ask("large")).is_success and (await rig.ask("large", MESSAGES)).is_success
        assert rig.calls == [("site", "large"), ("two", "large")]
        rig.set_app("site", route="/")
        await rig.http.post("/score")
        assert rig.ingress_paths == [CHAT, "/score"]
    apps = {"site": AppRecord("/", "Site", patterns), "chat": AppRecord("/c", "I", llm=found("m"))}
    assert problems(Config(), Snapshot(None, apps=apps))[-1].startswith(
        "site serves /v1 itself, so m"
    )
