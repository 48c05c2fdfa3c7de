"""OpenAI's envelope for errors, and a model's own error as a failure."""

from typing import Any

import orjson

from gateway.base.errors import ErrorFormat, Failure, Reason

_LONGEST_MESSAGE = 4096
_REASONS = {reason.http_status: reason for reason in reversed(Reason)}


class Refusal(Exception):
    """Ends the request, or its stream, with this failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def bad_request(message: str, param: str | None = None) -> Refusal:
    return Refusal(
        Failure(Reason.BAD_REQUEST, safe_text(message), param=param and safe_text(param))
    )


def bad_answer(problem: str) -> Refusal:
    return Refusal(Failure(Reason.HANDLER_FAILED, f"The model's answer {problem}.", status=502))


def safe_text(text: str) -> str:
    """Shortens text from a body, and escapes lone surrogates, which UTF-8 cannot encode."""
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def model_failure(status: int, body: bytes) -> Failure:
    """From OpenAI's envelope, FastAPI's `detail` or plain text. A `status` of 0 is unknown."""
    try:
        error = orjson.loads(body)
    except orjson.JSONDecodeError:
        error = body[:_LONGEST_MESSAGE].decode(errors="replace")
    if isinstance(error, dict):
        error = error.get("error") or error.get("detail") or error
    fields = error if isinstance(error, dict) else {}
    code = fields.get("code")
    status = status or (code if isinstance(code, int) and 400 <= code <= 599 else 500)
    reason = _REASONS.get(status, Reason.BAD_REQUEST if status < 500 else Reason.HANDLER_FAILED)
    return Failure(reason, safe_text(str(fields.get("message", error))), status=status)


def openai_error(failure: Failure) -> dict[str, Any]:
    return {
        "message": failure.message,
        "type": failure.reason.openai_type,
        "param": failure.param,
        "code": failure.http_status,
    }


def _envelope(failure: Failure) -> bytes:
    return orjson.dumps({"error": openai_error(failure)})


def openai_error_event(failure: Failure) -> bytes:
    return b"data: %s\n\n" % _envelope(failure)


OPENAI = ErrorFormat(b"application/json", _envelope)
