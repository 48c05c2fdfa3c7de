"""A route under /v1 that the gateway does not serve. The application's ingress may."""

from gateway.base.errors import Failure, Reason
from gateway.base.request import Request
from gateway.base.stream import Headers
from gateway.llm.errors import printable
from gateway.proxy.filter import Filter


def unknown_route(request: Request) -> Failure:
    route = printable(f"{request.method} {request.path[:256]}")
    return Failure(Reason.NOT_FOUND, f"Nothing serves {route}.")


class UnservedFilter(Filter):
    """Puts an ingress's 404 for a route that it does not have into the API's envelope."""

    _is_missing = False

    def on_request_head(self) -> None:
        # A model that is its own ingress often has no handler for HTTP at all.
        self.request.extra = {"may_lack_handler": True}

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        self._is_missing = status == 404 and self.exchange.failure is None
        if not self._is_missing:
            return headers
        kept = [header for header in headers if not header[0].lower().startswith(b"content-")]
        return [*kept, (b"content-type", self.request.error_format.content_type)]

    def on_response_body(self, data: bytes, end_stream: bool) -> bytes | None:
        if not self._is_missing:
            return data
        return self.request.error_format.body(unknown_route(self.request)) if end_stream else None
