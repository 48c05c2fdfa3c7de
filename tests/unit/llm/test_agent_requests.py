"""Small requests in the shapes that real agents send, to a model that is as strict as vLLM."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.control.records import RoutePattern
from gateway.llm.apis import messages, responses
from gateway.telemetry import metrics
from tests.apps.forecaster import reply
from tests.apps.strict_model import THOUGHT, StrictModel
from tests.unit.llm.rig import CHAT, HELLO, MESSAGES, RESPONSES, Server, serving
from tests.unit.llm.steps import finish
from tests.unit.llm.test_url_models import hosting, provider
from tests.unit.rig import on_uvloop

OBJECT = {"type": "object"}
PATCH = '*** Begin Patch\n+100% "é"\n*** End Patch'
CODEX_TOOLS = [
    {"type": "function", "name": "run", "parameters": OBJECT, "strict": False},
    {
        "type": "namespace",
        "name": "goals",
        "description": "About goals.",
        "tools": [{"type": "function", "name": "run", "parameters": OBJECT}],
    },
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"},
    },
    {"type": "tool_search", "execution": "client", "parameters": OBJECT},
    {"type": "web_search"},
]
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
_TYPES = {
    RESPONSES: (Response, TypeAdapter(ResponseStreamEvent)),
    MESSAGES: (Message, TypeAdapter(RawMessageStreamEvent)),
}
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


@contextlib.asynccontextmanager
async def serving_model(model, **config):
    async with serving({"one": ["small"]}, **config) as rig:
        rig.scripts["small"] = model
        yield rig


async def answer_of(rig, api, **fields):
    """The items or blocks, after the SDK's types have checked them. Streamed ones are as begun."""
    response = await rig.ask("small", api, **fields)
    assert response.status_code == 200, response.text
    whole, event = _TYPES[api]
    if not fields.get("stream"):
        whole.model_validate_json(response.text)
        return response.json()["output" if api == RESPONSES else "content"]
    lines = response.text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    for each in events:
        event.validate_python(each)
    if api == MESSAGES:
        return [each["content_block"] for each in events if "content_block" in each]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    items = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    return items


def left_out(rig):
    return {labels[-1]: count for labels, count in rig.counted(metrics.LEFT_OUT).items()}


def chat_of(api, **fields):
    return finish(api.to_chat(fields)).fields


def turn(role, content):
    return {"role": role, "content": content}


def text(words):
    return {"type": "text", "text": words}


@whole_and_streamed
@on_uvloop
async def test_every_tool_that_codex_runs_reaches_the_model_and_comes_back_in_its_form(stream):
    calls = [("run", {}), ("goals__run", {"a": 1}), ("patch", {"input": PATCH})]
    model = StrictModel([*calls, ("tool_search", {"query": "mail"})], [("mail", {})])
    request = {"tools": CODEX_TOOLS, "stream": stream, "store": False}
    async with serving_model(model) as rig:
        first = await answer_of(rig, RESPONSES, **request)
        assert left_out(rig) == {"tool": 1}
        plain, spaced, custom, search = first[2:]
        assert (plain["name"], plain.get("namespace")) == ("run", None)
        assert (spaced["name"], spaced["namespace"]) == ("run", "goals")
        assert (custom["type"], custom["input"]) == ("custom_tool_call", PATCH)
        assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "mail"})
        results = [
            {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "ok"}
            for call in (plain, spaced, custom)
        ]
        found = [{"type": "function", "name": "mail", "parameters": OBJECT}]
        results.append({"type": "tool_search_output", "call_id": search["call_id"], "tools": found})
        second = await answer_of(rig, RESPONSES, input=HELLO + first + results, **request)
    assert second[-1]["name"] == "mail"
    functions = [call["function"] for call in model.bodies[1]["messages"][1]["tool_calls"]]
    assert [(each["name"], json.loads(each["arguments"])) for each in functions] == model.plan[0]
    tools = json.dumps(model.bodies[0]["tools"])
    assert "start: hunk+" in tools and "About goals." in tools


def test_allowed_tools_limit_what_the_model_is_offered():
    choice = {"type": "allowed_tools", "mode": "required", "tools": CODEX_TOOLS[1:3]}
    chat = chat_of(responses, input="Go", tools=CODEX_TOOLS, tool_choice=choice)
    names = [tool["function"]["name"] for tool in chat["tools"]]
    assert (names, chat["tool_choice"]) == (["goals__run", "patch"], "required")


@on_uvloop
async def test_a_reference_to_a_stored_item_says_what_to_set():
    async with serving_model(StrictModel()) as rig:
        reference = {"type": "item_reference", "id": "msg_1"}
        response = await rig.ask("small", RESPONSES, input=[*HELLO, reference])
    assert response.status_code == 400 and "store: false" in response.json()["error"]["message"]


@pytest.mark.parametrize("api", [responses, messages])
def test_there_is_one_system_message_and_later_ones_keep_the_prefix(api):
    def chat(turns):
        if api is messages:
            return chat_of(api, system="One.", messages=turns)["messages"]
        turns = [each | {"role": each["role"].replace("system", "developer")} for each in turns]
        return chat_of(api, instructions="One.", input=turns)["messages"]

    first = [turn("system", "Two."), turn("user", "Hi"), turn("system", "Three.")]
    second = [*first, turn("assistant", "Yes?"), turn("system", "Four."), turn("user", "Bye")]
    assert chat(second) == [
        turn("system", "One.\nTwo."),
        turn("user", "Hi\n<system>\nThree.\n</system>"),
        turn("assistant", "Yes?"),
        turn("user", "<system>\nFour.\n</system>\nBye"),
    ]
    assert chat(first) == chat(second)[:2]


@on_uvloop
async def test_a_history_that_a_template_would_refuse_is_put_in_order():
    call = {"type": "function_call", "call_id": "c", "name": "run", "arguments": '{"cut'}
    result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    model = StrictModel()
    async with serving_model(model) as rig:
        await answer_of(rig, RESPONSES, input=[*HELLO, call, turn("developer", "Fine."), result])
        await answer_of(rig, RESPONSES, input=[turn("system", "Tell a joke.")])
    roles = [message["role"] for message in model.bodies[0]["messages"]]
    assert roles == ["user", "assistant", "tool", "user"]


@on_uvloop
async def test_claude_code_goes_on_after_a_pdf_and_a_tool_reference():
    references = [{"type": "tool_reference", "tool_name": name} for name in ("Read", "Gone")]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [PDF, *references]}
    history = [
        *HELLO,
        turn("assistant", [{"type": "tool_use", "id": "c", "name": "Read", "input": {}}]),
        turn("user", [result]),
    ]
    tools = [{"name": "Read", "input_schema": OBJECT, "defer_loading": True}]
    async with serving_model(StrictModel()) as rig:
        (answer,) = await answer_of(rig, MESSAGES, messages=history, tools=tools)
        assert left_out(rig) == {"content": 2}
    assert answer["text"].splitlines() == [
        "Done | [Left out, because this model cannot read it: application/pdf document]",
        "[You can call the tool Read.]",
        '[Left out, because this model cannot read it: tool_reference "Gone"]',
    ]


def test_claude_code_sessions_share_their_prefix():
    def chat(session):
        system = [text(f"x-anthropic-billing-header: cc_version=2.{session};"), text("Be brief.")]
        return chat_of(messages, system=system, messages=HELLO)["messages"]

    assert chat(1) == chat(2) == [turn("system", "Be brief."), *HELLO]


def test_a_system_message_may_add_and_remove_tools():
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    tools = [{"name": name, "input_schema": OBJECT} for name in "abc"]
    changes = [
        *(change("removal", name="a"), change("removal", name="b"), change("addition", name="b")),
        change("addition", definition=tools[2]),
    ]
    chat = chat_of(messages, messages=[*HELLO, turn("system", changes)], tools=tools[:2])
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["b", "c"]


@pytest.mark.parametrize("api", [RESPONSES, MESSAGES])
@on_uvloop
async def test_what_clients_will_invent_is_left_out_and_counted(api):
    model, novelty = StrictModel(), {"type": "hologram", "content": 7}
    history = {"input" if api == RESPONSES else "messages": [turn("user", [novelty])]}
    async with serving_model(model) as rig:
        fields = {"tools": [novelty], "mood": "sunny", "store": True, "cache_salt": "pepper"}
        await answer_of(rig, api, **history, **fields)
        assert left_out(rig) == {"field": 2, "tool": 1, "content": 1}
    note = "[Left out, because this model cannot read it: hologram]"
    assert model.bodies == [
        {"model": "small", "cache_salt": "pepper", "messages": [turn("user", note)]}
    ]


@whole_and_streamed
@pytest.mark.parametrize("thinking", [None, {"type": "disabled"}])
@on_uvloop
async def test_reasoning_that_nobody_asked_for_is_sent_only_in_place_of_nothing(thinking, stream):
    message = {"role": "assistant", "reasoning": THOUGHT}
    async with serving_model(lambda body: reply(body, message)) as rig:
        for content, kinds in (("", ["thinking"]), ("Hi", ["text"])):
            message["content"] = content
            blocks = await answer_of(rig, MESSAGES, thinking=thinking, stream=stream)
            assert [block["type"] for block in blocks] == kinds


@pytest.mark.parametrize(
    ("thinking", "effort", "shown"),
    [
        (None, None, False),
        ({"type": "disabled"}, "none", False),
        ({"type": "between_tools"}, "none", True),
        ({"type": "adaptive", "display": "omitted"}, None, True),
        ({"type": "enabled", "budget_tokens": 5000}, "medium", True),
        ({"type": "not yet invented"}, None, True),
    ],
)
def test_each_kind_of_thinking(thinking, effort, shown):
    chat = finish(messages.to_chat({"messages": HELLO, "thinking": thinking}))
    assert (chat.fields.get("reasoning_effort"), chat.options["shows_reasoning"]) == (effort, shown)


IMAGE = {"type": "image", "source": {"type": "url", "url": "data:image/png;base64,AAAA"}}
BUDGET = {"type": "enabled", "budget_tokens": 2000}


def refusing(is_refused, message, code=400):
    """A strict model with one more rule."""
    model = StrictModel()

    def chat(body):
        return refuse() if is_refused(body) else model(body)

    async def refuse():
        yield {"error": {"message": message, "code": code}}

    return chat, model


@pytest.mark.parametrize(("mode", "stream"), [("auto", True), ("ingress", False)])
@on_uvloop
async def test_a_model_without_eyes_or_reasoning_still_answers(mode, stream):
    model = StrictModel(sees_images=False, reasons=False)
    async with serving_model(model, apps={"one": {"openai": mode}}) as rig:
        rig.set_app("one", patterns=(RoutePattern(("POST",), CHAT),))
        history = [turn("user", [text("Look."), IMAGE])]
        await answer_of(rig, MESSAGES, messages=history, thinking=BUDGET, stream=stream)
        assert left_out(rig) == {"content": 1, "field": 1}
        assert rig.counted(metrics.CALLER_REQUESTS) == {("one", "small", "", "200"): 1}
    note = "[Left out, because this model cannot read it: image]"
    assert [body["messages"] for body in model.bodies] == [[turn("user", f"Look.\n{note}")]]


@on_uvloop
async def test_a_model_that_takes_one_image_gets_the_newest():
    chat, model = refusing(
        lambda body: json.dumps(body).count("base64") > 1,
        "At most 1 image(s) may be provided in one prompt.",
    )
    async with serving_model(chat) as rig:
        await answer_of(rig, MESSAGES, messages=[turn("user", [IMAGE, IMAGE])])
    parts = model.bodies[0]["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["text", "image_url"]


@pytest.mark.parametrize(
    ("field", "message", "limit"),
    [
        ("reasoning_effort", "reasoning_effort='none' is not supported.", {"max_tokens": 32000}),
        ("max_tokens", "max_tokens=32000 cannot be greater than max_model_len=8192.", {}),
        ("max_tokens", "Use 'max_completion_tokens' instead.", {"max_completion_tokens": 32000}),
    ],
)
@on_uvloop
async def test_a_setting_that_the_model_refuses_is_changed(field, message, limit):
    chat, model = refusing(lambda body: field in body, message)
    async with serving_model(chat) as rig:
        await answer_of(rig, MESSAGES, max_tokens=32000, thinking={"type": "disabled"})
    assert {name: value for name, value in model.bodies[0].items() if "max" in name} == limit


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("'reasoning_content'", "messages.1: property 'reasoning_content' is unsupported"),
        ("a-long-id", "Invalid 'user': string too long."),
    ],
)
@on_uvloop
async def test_a_session_goes_on_at_a_strict_hosted_api(part, message):
    chat, model = refusing(lambda body: part in str(body), message)
    answer = turn("assistant", [{"type": "thinking", "thinking": "Hm."}, text("Hi.")])
    sent = {"messages": [*HELLO, answer, *HELLO], "metadata": {"user_id": "a-long-id"}}
    async with serving_model(chat) as rig:
        await answer_of(rig, MESSAGES, **sent)
        assert sum(rig.counted(metrics.LEFT_OUT).values()) == 1
    assert model.bodies[0]["messages"][1]["content"] == "Hi."


@pytest.mark.parametrize(
    ("message", "is_full"),
    [
        ("This model's maximum context length is 9 tokens.", True),
        ("request (12 tokens) exceeds the available context size (9 tokens)", True),
        ("The temperature is too high.", False),
    ],
)
@on_uvloop
async def test_a_stream_of_responses_learns_of_a_full_context_as_codex_expects(message, is_full):
    async with serving_model(refusing(lambda body: True, message)[0]) as rig:
        assert (await rig.ask("small", RESPONSES)).status_code == 400
        response = await rig.ask("small", RESPONSES, stream=True)
        assert rig.counted(metrics.CALLER_REQUESTS) == {("one", "small", "", "400"): 2}
        assert not rig.counted(metrics.CALLER_TOKENS)
    assert response.status_code == (200 if is_full else 400)
    if is_full:
        failed = json.loads(response.text.split("data: ")[-2])["response"]
        assert failed["error"] == {"code": "context_length_exceeded", "message": message}


@on_uvloop
async def test_a_refusal_that_no_repair_helps_reaches_the_client():
    message = "This model's maximum context length is 9 tokens, and you requested 8 output tokens."
    async with serving_model(refusing(lambda body: True, message)[0]) as rig:
        response = await rig.ask("small", MESSAGES, max_tokens=8)
        assert ["max_tokens" in body for body in rig.bodies] == [True, False]
    assert response.status_code == 400
    assert response.json()["error"]["message"] == message


@on_uvloop
async def test_a_chat_keeps_its_system_messages_unless_the_template_refuses_them():
    history = [turn("system", "One."), turn("system", [text("Two.")]), *HELLO, turn("system", "3")]
    async with serving_model(StrictModel()) as rig:
        assert (await rig.ask("small", CHAT, messages=history)).status_code == 200
    folded = [turn("system", "One.\nTwo."), *HELLO, turn("user", "<system>\n3\n</system>")]
    assert [body["messages"] for body in rig.bodies] == [history, folded]


CHINESE = "天地玄黄" * 10
ESTIMATE = {"input_tokens": 30, "estimated": True}


async def count_of(rig, model="small"):
    body = {"model": model, "messages": [turn("user", [text(CHINESE)])]}
    return (await rig.http.post(f"{MESSAGES}/count_tokens", json=body)).json()


@on_uvloop
async def test_tokens_are_counted_by_the_model_if_it_can_and_in_time(monkeypatch):
    async def tokenize(self, body):
        await asyncio.sleep(delay)
        tokens = list(body["messages"][0]["content"].encode())
        yield {"tokens": tokens, "count": len(tokens)}

    async with serving_model(StrictModel()) as rig:
        assert await count_of(rig) == ESTIMATE
        monkeypatch.setattr(Server, "tokenize", tokenize, raising=False)
        delay = 0
        assert await count_of(rig) == {"input_tokens": 120}
        monkeypatch.setattr("gateway.llm.call._COUNT_SECONDS", 0.05)
        delay = 60
        assert await count_of(rig) == ESTIMATE
        assert not rig.calls and not rig.ingress_paths


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([{"count": 7}], {"input_tokens": 7}),
        ([{"tokens": []}, {"input_tokens": 8}], {"input_tokens": 8}),
        ([{"tokens": []}, {}], ESTIMATE),
    ],
)
@on_uvloop
async def test_a_model_at_a_url_counts_as_vllm_or_llama_cpp_does(answers, expected):
    async def respond(request):
        return web.json_response(answers[len(server.requests) - 1])

    async with provider() as server, hosting(server.url) as rig:
        server.answer = respond
        assert await count_of(rig, "hosted") == expected
    paths = ["/api/tokenize", "/api/v1/messages/count_tokens"]
    assert [request.path for request in server.requests] == paths[: len(answers)]
