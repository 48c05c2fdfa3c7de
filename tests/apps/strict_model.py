"""A model that follows a plan of tool calls, and refuses what vLLM with a Qwen template refuses.

Where a hosted server is stricter still, as with the order of tool results, it is that strict.
"""

import json
import re

from tests.apps.forecaster import reply

THOUGHT = "I follow the plan."
_EFFORTS = (None, "none", "minimal", "low", "medium", "high", "xhigh", "max")


class Refused(Exception):
    pass


class StrictModel:
    def __init__(self, *plan, sees_images=True, reasons=True):
        """Each step of the `plan` is one turn's calls: a list of tools' names with arguments.

        After the last step it answers with all that the tools have returned.
        """
        self.plan, self._sees_images, self._reasons = plan, sees_images, reasons
        self.bodies = []  # those that it has accepted

    async def __call__(self, body):
        try:
            self._check(body)
            message = self._message(body)
        except Refused as refusal:
            yield {"error": {"message": str(refusal), "type": "BadRequestError", "code": 400}}
            return
        self.bodies.append(body)
        if self._reasons and body.get("reasoning_effort") != "none":
            message["reasoning"] = THOUGHT
        async for item in reply(body, message):
            yield item

    def _message(self, body):
        messages = body["messages"]
        step = sum("tool_calls" in message for message in messages)
        if step >= len(self.plan) or not body.get("tools"):
            results = [text_of(message) for message in messages if message["role"] == "tool"]
            return {"role": "assistant", "content": " | ".join(["Done", *results])}
        offered = [tool["function"]["name"] for tool in body["tools"]]
        calls = []
        for number, (name, arguments) in enumerate(self.plan[step]):
            _require(name in offered, f"The plan needs {name}, but the tools are {offered}.")
            function = {"name": name, "arguments": json.dumps(arguments)}
            calls.append({"id": f"call_{step}_{number}", "type": "function", "function": function})
        return {"role": "assistant", "content": f"Step {step + 1}.", "tool_calls": calls}

    def _check(self, body):
        messages = body["messages"]
        roles = [message["role"] for message in messages]
        # vLLM itself turns a developer's message into the system's.
        _require(set(roles) <= {"system", "developer", "user", "assistant", "tool"}, "Wrong role.")
        _require("system" not in roles[1:], "System message must be at the beginning.")
        _require("user" in roles, "No user query found in messages.")
        unanswered = set()
        for message in messages:
            self._check_content(message)
            if message["role"] == "tool":
                _require(message["tool_call_id"] in unanswered, "A result has no call.")
                unanswered.remove(message["tool_call_id"])
                continue
            _require(not unanswered, "A call has no result.")
            for call in message.get("tool_calls") or ():
                _require(_is_object(call["function"]["arguments"]), "Arguments are no object.")
                unanswered.add(call["id"])
        _require(not unanswered, "A call has no result.")
        _check_tools(body)
        _require(body.get("reasoning_effort") in _EFFORTS, "Wrong reasoning_effort.")
        _require(body.get("stream") or not body.get("stream_options"), "Options need a stream.")
        has_budget = "thinking_token_budget" in body
        _require(self._reasons or not has_budget, "thinking_token_budget needs reasoning_config.")

    def _check_content(self, message):
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            _require(part["type"] in ("text", "image_url"), f"Unknown part type: {part['type']}")
            if part["type"] == "image_url":
                _require(message["role"] == "user", "Only a user's message may have images.")
                _require(self._sees_images, "qwen is not a multimodal model")


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(p.get("text", "") for p in content)


def _check_tools(body):
    tools, choice = body.get("tools") or (), body.get("tool_choice")
    _require(all(tool["type"] == "function" for tool in tools), "A tool must be a function.")
    names = [tool["function"]["name"] for tool in tools]
    _require(all(re.fullmatch(r"[\w-]+", name) for name in names), "A tool has a wrong name.")
    _require(len(set(names)) == len(names), "Two tools have one name.")
    _require(tools or choice in (None, "none"), "When using tool_choice, tools must be set.")
    if choice not in (None, "none", "auto", "required"):
        _require(choice["function"]["name"] in names, "tool_choice matches no tool.")


def _is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _require(condition, message):
    if not condition:
        raise Refused(message)
