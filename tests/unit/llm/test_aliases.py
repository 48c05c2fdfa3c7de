"""Aliases: a list is tried in order, and a map splits."""

import asyncio
from collections import Counter

import pytest

from gateway.telemetry import metrics
from tests.unit.agent.replica import until
from tests.unit.llm.rig import APIS, key, serving
from tests.unit.llm.test_root import found, warnings
from tests.unit.rig import on_uvloop

LLM = {"aliases": {"smart": ["large", "small", "tiny"], "fast": {"small": 75, "large": 25}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_the_next_model_gets_what_fails_before_its_first_item(api, stream):
    async with serving(llm=LLM, keys=[key("k")]) as rig:
        rig.scripts = {"large": {"fail": "raise"}, "small": {"fail": "raise"}}
        response = await rig.ask("smart", api, key="k", stream=stream)
        assert response.is_success and '"model":"tiny"' in response.text
        assert "smart" not in response.text
        assert [model for _, model in rig.calls] == ["large", "small", "tiny"]
        assert rig.counted(metrics.FAILOVERS) == {("two", "large"): 1, ("one", "small"): 1}
        assert rig.counted(metrics.CALLER_REQUESTS) == {("one", "tiny", "k", "200"): 1}

        rig.scripts["tiny"] = {"fail": "raise"}
        assert (await rig.ask("smart", api, key="k", stream=stream)).status_code == 500


@on_uvloop
async def test_a_model_that_is_down_failed_or_too_slow_is_passed_over():
    async with serving(llm=LLM, absent=["two"]) as rig:
        assert (await rig.ask("smart")).json()["model"] == "small"
        rig.set_deployment("two", available=False, scales_to_zero=True)
        assert (await rig.ask("smart")).json()["model"] == "small"
        rig.set_app("one", llm=found(timeout=0.3))
        rig.scripts["small"] = {"first": 40}
        assert (await rig.ask("smart")).json()["model"] == "tiny"


@on_uvloop
async def test_a_model_with_a_full_queue_is_passed_over(tmp_path):
    async with serving(llm=LLM, capacity=1) as rig:
        rig.set_deployment("two", max_queued=1)
        rig.scripts["large"] = {"gate": str(tmp_path / "gate")}
        waiting = [asyncio.ensure_future(rig.ask("smart")) for _ in range(2)]
        await until(lambda: rig.calls and rig.plane.table.pool("two", "Model").queue.size)
        assert (await rig.ask("smart")).json()["model"] == "small"
        (tmp_path / "gate").touch()
        assert [r.json()["model"] for r in await asyncio.gather(*waiting)] == ["large"] * 2


@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_no_other_model_follows_a_clients_error_or_a_byte(api):
    async with serving(llm=LLM) as rig:
        rig.scripts["large"] = {"fail": "refuse"}
        assert (await rig.ask("smart", api)).status_code == 422
        rig.scripts["large"] = {"fail": "raise", "after": 1}
        response = await rig.ask("smart", api, stream=True)
        assert "w0 " in response.text and '"error"' in response.text
        assert rig.calls == [("two", "large")] * 2


@on_uvloop
async def test_an_alias_leads_only_to_the_callers_models():
    keys = [
        key("some", models=["smart", "large", "tiny"]),
        key("by-app", apps=["two"]),
        key("none", models=["smart"]),
    ]
    async with serving(llm=LLM, keys=keys) as rig:
        rig.scripts["large"] = {"fail": "raise"}
        assert (await rig.ask("smart", key="some")).json()["model"] == "tiny"
        assert (await rig.ask("smart", key="by-app")).status_code == 500
        assert (await rig.ask("smart", key="none")).status_code == 403
        assert (await rig.ask("fast", key="some")).status_code == 403
        assert ("one", "small") not in rig.calls
        assert await rig.listed(key="some") == ["large", "smart", "tiny"]


@on_uvloop
async def test_a_request_that_tries_two_applications_pays_once():
    limited = key("k", requests_per_second=0.01, burst=1, max_concurrent=1, tokens_per_minute=60)
    async with serving(llm=LLM, keys=[limited]) as rig:
        rig.scripts["large"] = {"fail": "raise"}
        response = await rig.ask("smart", key="k", max_tokens=100)
        assert response.json()["model"] == "small"


@on_uvloop
async def test_under_a_prefix_an_alias_has_that_applications_models():
    async with serving(llm=LLM) as rig:
        assert (await rig.ask("smart", prefix="/one")).json()["model"] == "small"
        assert await rig.listed("/two") == ["fast", "large", "smart"]


@on_uvloop
async def test_a_map_splits_by_percentage_and_keeps_a_session():
    async with serving(llm=LLM) as rig:

        async def model_of(session):
            return (await rig.ask("fast", headers={"x-session-id": session})).json()["model"]

        first = [await model_of(f"s{number}") for number in range(120)]
        assert 15 < Counter(first)["large"] < 45
        assert [await model_of(f"s{number}") for number in range(20)] == first[:20]
        assert {(await rig.ask("fast")).json()["model"] for _ in range(80)} == {"small", "large"}


def test_an_alias_for_a_missing_model_is_reported():
    (warning,) = warnings({"one": found("m")}, llm={"aliases": {"a": ["m", "gone"]}})
    assert warning.startswith("The alias a names gone")
