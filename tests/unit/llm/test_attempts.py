"""Each of a request's attempts has its own request and guards, and the request ends once."""

import asyncio

import pytest

from gateway.plugin import Plugin, Response
from tests.unit.agent.replica import until
from tests.unit.llm.rig import CHAT, serving
from tests.unit.llm.test_root import found
from tests.unit.rig import on_uvloop

LLM = {"aliases": {"smart": ["large", "small", "tiny"]}}
FAILS = {"fail": "raise"}
WITNESS = {"filters": [{"use": f"{__name__}:Witness"}]}


class Witness(Plugin):
    seen = None

    async def on_request(self, request):
        await asyncio.sleep(0)
        self.seen.append((request.app, request.headers.get("x-marked-by")))
        request.headers["x-marked-by"] = request.app
        return Response(429) if request.headers.get("x-refuse") == request.app else None

    def on_response(self, request, response):
        response.headers.add("x-answered-by", request.app)

    def on_end(self, request, outcome):
        self.seen.append(outcome)


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(Witness, "seen", [])
    return Witness.seen


def watch_records(rig):
    records, finished = [], rig.plane.recorder.finished

    def note(request, *rest):
        records.append((request.info.app, request.info.route, request.info.outcome))
        finished(request, *rest)

    rig.plane.recorder.finished = note
    return records


@on_uvloop
async def test_each_attempt_passes_its_guards_with_the_request_as_it_was_sent(seen):
    async with serving(llm=LLM, apps={"*": WITNESS}) as rig:
        records, rig.scripts["large"] = watch_records(rig), FAILS
        response = await rig.ask("smart")
        assert seen == [("two", None), "500", ("one", None), "200"]
        assert response.headers.get_list("x-answered-by") == ["one"]
        assert len(response.headers.get_list("x-request-id")) == 1
        assert records == [("one", f"/one{CHAT}", "200")]


@on_uvloop
async def test_a_guards_refusal_ends_the_request(seen):
    async with serving(llm=LLM, apps={"*": WITNESS}) as rig:
        records, rig.scripts["large"] = watch_records(rig), FAILS
        for app, calls in (("two", []), ("one", [("two", "large")])):
            response = await rig.ask("smart", headers={"x-refuse": app})
            assert (response.status_code, rig.calls) == (429, calls)
        assert [(app, outcome) for app, _, outcome in records] == [("two", "429"), ("one", "429")]


@pytest.mark.parametrize("prefix", ["", "/one"])
@on_uvloop
async def test_two_attempts_in_one_application_pay_its_limit_once_and_have_one_copy(prefix):
    one = {"per_address": {"requests_per_second": 0.01, "burst": 1}, "mirror": {"shadow": 100}}
    models = {"one": ["small", "tiny"], "shadow": []}
    async with serving(models, llm=LLM, apps={"one": one}) as rig:
        records, rig.scripts["small"] = watch_records(rig), FAILS
        assert (await rig.ask("smart", prefix=prefix)).json()["model"] == "tiny"
        await until(lambda: not rig.plane.recorder.open_requests())
        assert sorted(app for app, _, _ in records) == ["one", "shadow"]
        assert (await rig.ask("smart", prefix=prefix)).status_code == 429


@pytest.mark.parametrize("prefix", ["", "/one"])
@on_uvloop
async def test_an_attempt_after_a_failed_canary_is_the_sources(prefix, seen):
    apps = {"one": {"split": {"next": 100}}, "next": WITNESS}
    async with serving({"one": [], "next": []}, llm=LLM, apps=apps) as rig:
        rig.set_app("one", llm=found("small", "tiny"))
        rig.set_app("next", llm=found("small"))
        records, rig.scripts["small"] = watch_records(rig), FAILS
        response = await rig.ask("smart", prefix=prefix)
        assert rig.calls == [("next", "small"), ("one", "tiny")]
        assert seen == [("next", None), "500"] and "x-answered-by" not in response.headers
        assert records == [("one", f"/one{CHAT}", "200")]


@on_uvloop
async def test_a_later_attempt_has_its_own_applications_timeout():
    async with serving(llm=LLM, apps={"one": {"timeout": "50ms"}}) as rig:
        rig.scripts = {"large": FAILS, "small": {"first": 40}}
        response = await rig.ask("smart")
        assert response.status_code == 408 and "0.05s" in response.text


@on_uvloop
async def test_an_application_that_loses_its_models_meanwhile_is_passed_over(tmp_path):
    async with serving({"one": ["large"], "two": [], "three": ["tiny"]}, llm=LLM) as rig:
        rig.set_app("two", llm=found("small"))
        rig.scripts["large"] = {"gate": str(tmp_path / "gate"), "leg": "decode", **FAILS}
        answer = asyncio.ensure_future(rig.ask("smart"))
        await until(lambda: rig.calls)
        rig.set_app("two")
        (tmp_path / "gate").touch()
        assert (await answer).json()["model"] == "tiny"
