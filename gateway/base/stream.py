"""The two ends between which an exchange relays a request.

    client  <->  Downstream  <->  Exchange  <->  Upstream  <->  replica

They talk by plain calls, with no task for each request. Bodies are bytes; WebSocket and gRPC
messages are `wire.messages` inside them. Nothing follows a call whose `end_stream` is true.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from gateway.base.errors import Failure
from gateway.base.request import Header, Request

Headers = Sequence[Header]

# An HTTP body this small is awaited before `start`, so that a slow client holds no slot for it.
SMALL_BODY = 64 * 1024


class BadResponse(Exception):
    """Raised by a downstream for a response that must not go out, or that it has cut off."""


class Downstream(Protocol):
    """Takes the response, and regulates the request's body."""

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        """`data` is the start of the body, so that a small response is one call and one write."""

    def on_response_body(self, data: bytes, end_stream: bool) -> None: ...

    def on_failure(self, failure: Failure) -> None:
        """End with an error. After the head, the response must not look complete."""

    def is_writable(self) -> bool:
        """After returning False, the downstream calls `resume_writing` when it has room again."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...


class Upstream(Protocol):
    """Takes the request's body, and produces the response."""

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        """May come before or after `start`."""

    def start(self) -> None: ...

    def resume_writing(self) -> None:
        """The downstream has room again."""

    def hang_up(self) -> None:
        """Tell the handler that the client left, and let it run on."""

    def cancel(self) -> None:
        """Stop the work. The downstream hears nothing more."""


class ClientStream(Protocol):
    """An exchange, as the protocol that read its request sees it."""

    def on_request_body(self, data: bytes, end_stream: bool) -> None: ...

    def start(self) -> None:
        """Enough of the request has arrived for it to take a replica's slot."""

    def resume_writing(self) -> None: ...

    def report_status(self, status: str) -> None:
        """A gRPC status or a WebSocket's close code, which only the protocol can read."""

    def on_client_gone(self) -> None: ...

    def fail(self, failure: Failure) -> None: ...


Handler = Callable[[Request, Downstream], ClientStream]
