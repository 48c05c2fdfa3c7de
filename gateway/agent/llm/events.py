"""Turns what a model yields into server-sent events, and notes the usage and errors in it."""

import json
from typing import Any

from pydantic import ValidationError

from ...wire.chunks import has_output

DONE = "data: [DONE]\n\n"

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class ModelError(Exception):
    """An answer in OpenAI's error envelope."""

    def __init__(self, status: int, message: str, kind: str = "", **fields: Any) -> None:
        super().__init__(message)
        self.status = status
        kind = kind or ("invalid_request_error" if status < 500 else "server_error")
        self.envelope = {
            "error": {"message": message, "type": kind, "param": None, "code": status, **fields}
        }

    @classmethod
    def invalid(cls, error: ValidationError) -> "ModelError":
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        message = f"Invalid request: {place}: {first['msg']}" if place else first["msg"]
        return cls(400, message, param=place or None, code="invalid_parameter")

    @classmethod
    def yielded(cls, error: Any) -> "ModelError":
        fields = dict(error) if isinstance(error, dict) else {"message": error}
        code = fields.get("code")
        if isinstance(code, int) and 400 <= code <= 599:
            status = code
        else:
            status = 400 if fields.get("type") == "invalid_request_error" else 500
        kept = {name: fields[name] for name in ("param", "code") if fields.get(name) is not None}
        return cls(status, str(fields.get("message", "")), fields.get("type") or "", **kept)


def as_answer(item: Any) -> dict[str, Any]:
    """One answer or chunk as a dict. Raises `ModelError` if it is an error."""
    answer = item.model_dump(mode="json") if hasattr(item, "model_dump") else item
    if not isinstance(answer, dict):
        raise TypeError(f"A model must yield dicts, not {type(item).__name__}.")
    if answer.get("error"):
        raise ModelError.yielded(answer["error"])
    return answer


def token_counts(answer: dict[str, Any]) -> dict[str, int]:
    usage = answer.get("usage")
    if not isinstance(usage, dict):
        return {}
    names = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}
    return {
        ours: count
        for theirs, ours in names.items()
        if isinstance(count := usage.get(theirs), int) and 0 <= count < 2**31
    }


class Events:
    """One stream. A model's own `[DONE]` is dropped, because the call adds the only one."""

    def __init__(self, wants_usage: bool) -> None:
        self.counts: dict[str, int] = {}
        self.has_output = False
        self._wants_usage = wants_usage

    def render(self, item: Any) -> str:
        """May be empty. Raises `ModelError` for an error."""
        if not isinstance(item, str):
            chunk = as_answer(item)
            return f"data: {encode(chunk)}\n\n" if self._keep(chunk) else ""
        # Ray's engines yield finished events, and most need no parsing.
        if self.has_output and not ('"prompt_tokens"' in item or '"error"' in item or DONE in item):
            return item
        return "".join(f"{event}\n\n" for event in item.split("\n\n") if self._keep_text(event))

    def _keep_text(self, event: str) -> bool:
        if not event.startswith("data:"):
            if event and not event.startswith((":", "event:")):
                raise TypeError("A model must yield dicts, or whole server-sent events.")
            return bool(event)
        data = event[5:].strip()
        return data != "[DONE]" and self._keep(as_answer(json.loads(data)))

    def _keep(self, chunk: dict[str, Any]) -> bool:
        self.has_output = self.has_output or has_output(chunk)
        if not chunk.get("usage"):
            return True
        self.counts = token_counts(chunk)
        # Clients that did not ask for usage expect a choice in every chunk.
        return self._wants_usage or bool(chunk.get("choices"))
