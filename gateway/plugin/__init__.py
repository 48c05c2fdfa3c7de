"""The public interface for plug-ins. docs/plugins.md is its manual.

These are plain objects with no gateway behind them, so a unit test makes a `Request` and calls the
plug-in's methods itself.
"""

from collections import Counter
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any

from gateway.plugin._headers import Headers

__all__ = ["Headers", "Plugin", "Request", "Response"]

_HeadersLike = Mapping[str, str] | Iterable[tuple[str, str]]


class Request:
    """A request's head. Changes to `headers` reach the application; the rest only describes it."""

    def __init__(
        self,
        method: str = "GET",
        path: str = "/",
        *,
        query: str = "",
        headers: _HeadersLike = (),
        protocol: str = "http",
        app: str = "",
        client: str | None = None,
        caller: str | None = None,
        issuer: str | None = None,
    ) -> None:
        self.method = method
        self.path = path  # decoded, after the application's prefix; for gRPC, /Service/Method
        self.query = query  # as sent
        self.headers = Headers(headers)
        self.protocol = protocol  # http, websocket or grpc
        self.app = app
        self.client = client  # the address, after `trusted_proxies`
        # The name of its key, or the one in its token: ISSUER#NAME if there are several issuers.
        self.caller = caller
        self.issuer = issuer  # of its token
        self.state: dict[str, Any] = {}  # the plug-in's own, from one phase to the next
        self.log: dict[str, str | int | float] = {}  # fields for the access log
        self.counts = Counter[str]()  # added to gateway_plugin_events_total


class Response:
    """A plug-in's own answer, or the head of the application's."""

    def __init__(self, status: int = 200, body: str | bytes = b"", *, headers: _HeadersLike = ()):
        if not 100 <= status <= 599:
            raise ValueError(f"{status} is not a status from 100 to 599")
        self._status = int(status)
        self.body = body.encode() if isinstance(body, str) else body
        self.headers = Headers(headers)

    @property
    def status(self) -> int:
        return self._status


class Plugin:
    """Made once in each worker, with the file's `with` as keyword arguments."""

    def on_request(self, request: Request) -> Response | Awaitable[Response | None] | None:
        """Return None to admit the request, or a `Response` to answer it. May be `async`."""
        return None

    def on_response(self, request: Request, response: Response) -> None:
        """May change the response's headers. Its body is not here."""

    def on_end(self, request: Request, outcome: str) -> None:
        """Called once. `outcome` is the status that the access log shows."""
