"""Turns what a model yields into server-sent events, and notes the usage and errors in it."""

import json
import math
from typing import Any

from pydantic import ValidationError

from ...wire.model_stream import EventReader, data_of, has_output, token_counts

DONE = "data: [DONE]\n\n"

# What OpenAI and vLLM send for the log probability of a token that cannot occur.
_LEAST_LOGPROB = -9999.0

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def encode(value: Any) -> str:
    """Valid JSON, which has no infinity and no NaN."""
    try:
        return _encode(value)
    except ValueError:
        return _encode(_finite(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return _LEAST_LOGPROB if value < 0 else None
    return value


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
    if hasattr(answer, "__fields__"):  # a model of pydantic 1, which older Rays allow
        answer = json.loads(answer.json())
    if not isinstance(answer, dict):
        raise TypeError(f"A model must yield dicts, not {type(item).__name__}.")
    if answer.get("error"):
        raise ModelError.yielded(answer["error"])
    return answer


def _may_be_invalid(text: str) -> bool:
    """Python's `json.dumps` writes these words for numbers that JSON lacks."""
    return "Infinity" in text or "NaN" in text


class Events:
    """One stream. A model's own `[DONE]` is dropped, because the call adds the only one."""

    def __init__(self, wants_usage: bool) -> None:
        self.counts: dict[str, int] = {}
        self.has_output = False
        self._wants_usage = wants_usage

    def render(self, item: Any) -> str:
        """The events to send for an item, if any. Raises `ModelError` if it is an error."""
        if not isinstance(item, str):
            chunk = as_answer(item)
            return f"data: {encode(chunk)}\n\n" if self._keep(chunk) else ""
        # Ray's engines yield finished events, and most need no parsing.
        if self.has_output and not (
            '"prompt_tokens"' in item or '"error"' in item or DONE in item or _may_be_invalid(item)
        ):
            return item
        return "".join(map(self._render_event, EventReader().feed(item.encode(), end_stream=True)))

    def _render_event(self, event: bytes) -> str:
        text, data = f"{event.decode()}\n\n", data_of(event).decode()
        if not event.startswith(b"data:"):
            if event and not event.startswith((b":", b"event:")):
                raise TypeError("A model must yield dicts, or whole server-sent events.")
            return text if event else ""
        if data == "[DONE]" or not self._keep(chunk := as_answer(json.loads(data))):
            return ""
        return f"data: {encode(chunk)}\n\n" if _may_be_invalid(data) else text

    def _keep(self, chunk: dict[str, Any]) -> bool:
        self.has_output = self.has_output or has_output(chunk)
        if not chunk.get("usage"):
            return True
        self.counts = token_counts(chunk["usage"])
        # Clients that did not ask for usage expect a choice in every chunk.
        return self._wants_usage or bool(chunk.get("choices"))
