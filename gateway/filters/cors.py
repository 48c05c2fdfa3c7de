"""Cross-origin rules for one application."""

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, WEBSOCKET, Header, Request
from gateway.base.stream import Headers
from gateway.config import schema
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter

ORIGIN_REFUSED = Failure(Reason.FORBIDDEN, "This cross-origin request is not allowed.")


class CorsRules:
    def __init__(self, config: schema.Cors) -> None:
        self.config = config
        self._origins = {origin.lower().encode() for origin in config.origins}
        self._methods = {method.upper().encode() for method in config.methods}
        self._headers = {name.lower().encode() for name in config.headers}

    def allows(self, origin: bytes) -> bool:
        return b"*" in self._origins or origin.lower() in self._origins

    def response_headers(self, origin: bytes | None) -> list[Header]:
        headers = [(b"vary", b"origin")]
        if origin is not None and self.allows(origin):
            headers.append((b"access-control-allow-origin", origin))
            if self.config.credentials:
                headers.append((b"access-control-allow-credentials", b"true"))
            if exposed := ", ".join(self.config.expose_headers):
                headers.append((b"access-control-expose-headers", exposed.encode()))
        return headers

    def preflight_headers(self, request: Request, origin: bytes) -> list[Header] | None:
        """What to add to `response_headers` for a preflight; None if it is refused."""
        method = request.header(b"access-control-request-method") or b""
        asked = request.header(b"access-control-request-headers") or b""
        names = {name.strip() for name in asked.lower().split(b",")} - {b""}
        if not (
            self.allows(origin)
            and (b"*" in self._methods or method in self._methods)
            and (b"*" in self._headers or names <= self._headers)
        ):
            return None
        headers = [
            (b"access-control-allow-methods", method),
            (b"access-control-max-age", b"%d" % self.config.max_age),
            (b"vary", b"access-control-request-method, access-control-request-headers"),
        ]
        return [*headers, (b"access-control-allow-headers", asked)] if names else headers


class CorsFilter(Filter):
    def __init__(self, cors: CorsRules, exchange: Exchange) -> None:
        super().__init__(exchange)
        self.cors = cors
        self._headers: list[Header] = []

    def on_request_head(self) -> None:
        request, cors = self.request, self.cors
        origin = request.header(b"origin")
        self._headers = cors.response_headers(origin)
        if origin is None or request.protocol == GRPC:
            return
        if is_preflight(request):
            allowed = cors.preflight_headers(request, origin)
            if allowed is None:
                self.exchange.fail(ORIGIN_REFUSED)
            else:
                self._headers += allowed
                self.exchange.respond(204)
        # Browsers leave it to the server to check a WebSocket's origin.
        elif request.protocol == WEBSOCKET and not cors.allows(origin):
            self.exchange.fail(ORIGIN_REFUSED)

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        # Browsers reject a response with two sets of these headers, so the application's go.
        kept = [h for h in headers if not h[0].lower().startswith(b"access-control-")]
        return kept + self._headers


def is_preflight(request: Request) -> bool:
    return request.method == "OPTIONS" and bool(request.header(b"access-control-request-method"))
