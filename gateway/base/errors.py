"""The errors that people and clients see, each with its HTTP, gRPC and OpenAI form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import final


class UserError(Exception):
    """Something that the operator must fix. The text is one sentence, with the remedy."""


class Reason(Enum):
    """Why the gateway itself ended a request. The lower-case name is the metric label."""

    BAD_REQUEST = (400, "INVALID_ARGUMENT", "invalid_request_error")
    NO_KEY = (401, "UNAUTHENTICATED", "authentication_error")
    FORBIDDEN = (403, "PERMISSION_DENIED", "permission_error")
    NOT_FOUND = (404, "NOT_FOUND", "not_found_error")
    TIMEOUT = (408, "DEADLINE_EXCEEDED", "timeout_error")
    SLOW_CLIENT = (408, "DEADLINE_EXCEEDED", "client_timeout_error")
    BODY_TOO_LARGE = (413, "RESOURCE_EXHAUSTED", "invalid_request_error")
    RATE_LIMITED = (429, "RESOURCE_EXHAUSTED", "rate_limit_error")
    HEAD_TOO_LARGE = (431, "RESOURCE_EXHAUSTED", "invalid_request_error")
    HANDLER_FAILED = (500, "INTERNAL", "server_error")
    REPLICA_LOST = (500, "UNAVAILABLE", "server_error")
    OVERLOADED = (503, "RESOURCE_EXHAUSTED", "overloaded_error")
    UNAVAILABLE = (503, "UNAVAILABLE", "server_error")

    def __init__(self, http_status: int, grpc_code: str, openai_type: str) -> None:
        self.http_status = http_status
        self.grpc_code = grpc_code
        self.openai_type = openai_type


@final
@dataclass(frozen=True, slots=True)
class Failure:
    reason: Reason
    message: str
    retry_after: float | None = None
    status: int | None = None  # in place of the reason's own
    param: str | None = None  # the field of the request's body that is at fault
    bearer_error: str | None = None  # RFC 6750's code for what is wrong with the credential

    @property
    def http_status(self) -> int:
        return self.status or self.reason.http_status


@dataclass(frozen=True, slots=True)
class ErrorFormat:
    """How an HTTP API spells a failure."""

    content_type: bytes
    body: Callable[[Failure], bytes]
    event: Callable[[Failure], bytes] | None = None  # announces one in a response that has begun

    def response(self, failure: Failure) -> tuple[list[tuple[bytes, bytes]], bytes]:
        headers = [(b"content-type", self.content_type)]
        if failure.retry_after is not None:
            headers.append((b"retry-after", b"%d" % math.ceil(failure.retry_after)))
        if failure.reason is Reason.NO_KEY or failure.bearer_error:
            error = f', error="{failure.bearer_error}"' if failure.bearer_error else ""
            headers.append((b"www-authenticate", f'Bearer realm="gateway"{error}'.encode()))
        return headers, self.body(failure)


def body_too_large(limit: float) -> Failure:
    return Failure(Reason.BODY_TOO_LARGE, f"The request's body is over the limit of {limit} bytes.")


PLAIN_TEXT = ErrorFormat(b"text/plain; charset=utf-8", lambda failure: failure.message.encode())

HANDLER_FAILED = Failure(Reason.HANDLER_FAILED, "Internal Server Error")
REPLICA_LOST = Failure(Reason.REPLICA_LOST, "Internal Server Error")
SESSION_ENDED = Failure(
    Reason.NOT_FOUND, "The session has ended with its replica. Start a new one."
)
TOO_MANY_QUEUED_BYTES = Failure(
    Reason.OVERLOADED, "Request dropped because the waiting requests' bodies fill the gateway.", 1
)
