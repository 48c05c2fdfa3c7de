"""OpenAI's envelope for errors."""

from dataclasses import replace

import orjson

from gateway.base.errors import ErrorFormat, Failure


def _envelope(failure: Failure) -> bytes:
    error = {
        "message": failure.message,
        "type": failure.reason.openai_type,
        "param": None,
        "code": failure.http_status,
    }
    return orjson.dumps({"error": error})


OPENAI = ErrorFormat(b"application/json", _envelope)
OPENAI_STREAM = replace(OPENAI, event=lambda failure: b"data: %s\n\n" % _envelope(failure))
