"""Silent streams."""

import asyncio

import anthropic
import openai
import pytest

from tests.support.conversations import anthropic_sdk, openai_sdk
from tests.unit.agent.replica import until
from tests.unit.llm.rig import APIS, CHAT, HELLO, MESSAGES, RESPONSES, serving
from tests.unit.rig import add_replica, on_uvloop

LLM = {"keep_alive": "20ms", "aliases": {"smart": ["large", "small"]}}
PINGS = {CHAT: ": keep-alive", RESPONSES: ": keep-alive", MESSAGES: "event: ping"}
ENDS = {CHAT: "[DONE]", RESPONSES: "response.incomplete", MESSAGES: "message_stop"}


async def read_until(lines, text):
    async for line in lines:
        if text in line:
            return
    pytest.fail(f"The stream ended with no {text}.")


@pytest.mark.parametrize("engine", ["uvloop", "socketify"])
@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_pings_fill_a_cold_start_and_a_pause(api, engine, tmp_path):
    async with serving(llm=LLM, absent=["two"], engine=engine) as rig:
        rig.scripts["large"] = {"gate": str(tmp_path / "gate")}
        async with rig.stream("large", api) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            lines = response.aiter_lines()
            await read_until(lines, PINGS[api])
            await read_until(lines, PINGS[api])
            add_replica(rig.plane, rig.replicas["two"], "two")
            await read_until(lines, "w0 ")
            await read_until(lines, PINGS[api])
            (tmp_path / "gate").touch()
            await read_until(lines, ENDS[api])
            await lines.aclose()


def open_stream(url, api):
    if api == MESSAGES:
        create = anthropic_sdk(url).messages.create
        return create(model="smart", messages=HELLO, max_tokens=9, stream=True)
    if api == RESPONSES:
        return openai_sdk(url).responses.create(model="smart", input="Hello", stream=True)
    return openai_sdk(url).chat.completions.create(model="smart", messages=HELLO, stream=True)


@pytest.mark.parametrize("fault", ["refuse", "raise", "lose"])
@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_an_error_after_a_ping_makes_the_sdk_raise(api, fault, tmp_path):
    async with serving(llm={**LLM, "aliases": {"smart": "large"}}) as rig:
        rig.scripts["large"] = {"gate": str(tmp_path / "gate"), "leg": "decode", "fail": fault}
        stream = await asyncio.to_thread(open_stream, rig.url, api)
        await until(lambda: rig.calls)
        if fault == "lose":
            rig.replicas["two"].drop_links()
        else:
            (tmp_path / "gate").touch()
        message = "too long" if fault == "refuse" else "Internal Server Error"
        with pytest.raises((openai.APIError, anthropic.APIError), match=message):
            await asyncio.to_thread(list, stream)
        assert rig.calls == [("two", "large")]


@on_uvloop
async def test_an_answer_that_is_not_streamed_gets_no_ping():
    async with serving(llm=LLM) as rig:
        assert (await rig.ask("large", script={"first": 0.1})).json()["model"] == "large"


@pytest.mark.parametrize("second", ["answers", "fails", "is closed"])
@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_the_next_model_gets_a_request_whose_first_fails_after_a_ping(api, second, tmp_path):
    async with serving(llm=LLM, apps={"one": {"max_body": 1}} if "closed" in second else {}) as rig:
        rig.scripts["large"] = {"gate": str(tmp_path / "gate"), "leg": "decode", "fail": "raise"}
        rig.scripts["small"] = {"fail": "refuse"} if second == "fails" else {}
        stream = await asyncio.to_thread(open_stream, rig.url, api)
        (tmp_path / "gate").touch()
        if second == "answers":
            assert "w2" in str(await asyncio.to_thread(list, stream))
            assert rig.calls == [("two", "large"), ("one", "small")]
        else:
            message = "too long" if second == "fails" else "over the limit"
            with pytest.raises((openai.APIError, anthropic.APIError), match=message):
                await asyncio.to_thread(list, stream)


@pytest.mark.parametrize("prefix", ["", "/one"])
@pytest.mark.parametrize("api", APIS)
@on_uvloop
async def test_an_attempt_that_a_split_moves_after_a_ping_fails_with_an_event(
    api, prefix, tmp_path
):
    models = {"one": ["large", "small"], "two": ["small"]}
    apps = {"one": {"split": {"two": 100}}, "two": {"timeout": "1ms"}}
    async with serving(models, absent=["two"], llm=LLM, apps=apps) as rig:
        rig.scripts["large"] = {"gate": str(tmp_path / "gate"), "leg": "decode", "fail": "raise"}
        stream = await asyncio.to_thread(open_stream, rig.url + prefix, api)
        (tmp_path / "gate").touch()
        with pytest.raises((openai.APIError, anthropic.APIError), match="timed out"):
            await asyncio.to_thread(list, stream)
