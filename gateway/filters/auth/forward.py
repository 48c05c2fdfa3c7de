"""Asks another service about each request, as nginx's `auth_request` and Traefik do.

This loads aiohttp, so import it only when the configuration has `forward_auth`.
"""

import logging
import time
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import aiohttp

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, Header, Request
from gateway.base.stream import Headers
from gateway.filters.auth.credentials import headers_with_jwts, may_use_cookies
from gateway.filters.waiting import (
    AMBIGUOUS_PATH,
    Tasks,
    WaitingFilter,
    has_slash_after_file,
    is_ambiguous,
)
from gateway.proxy.client_address import client_host
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import FilterFactory
from gateway.proxy.headers import authority, host_name
from gateway.proxy.router import RouteConfig

logger = logging.getLogger(__name__)

MAX_BODY = 256 * 1024
_CONNECTIONS = 128  # to one service
_QUIET_SECONDS = 10.0  # between two warnings

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_RETURNED = _HOP_BY_HOP | {b"content-length", b"date", b"server", b"x-request-id"}
_NOT_SENT = _HOP_BY_HOP | {b"content-length", b"expect", b"host", b"forwarded", b"x-real-ip"}
# The service trusts the first three to come from the gateway. The last is only for WebSockets.
_NOT_SENT_STARTS = (b"x-forwarded-", b"x-original-", b"x-auth-request-", b"sec-websocket-")
_PLAIN_IN_PATHS = "/!$&'()*+,:=@"
# Serve takes any spelling of this header, and a rule in the service would name just one.
_MODEL_HEADERS = (b"serve-multiplexed-model-id", b"serve_multiplexed_model_id")
_TWO_CREDENTIALS = Failure(Reason.BAD_REQUEST, "Send only one Authorization header.")
_NO_ANSWER = Failure(Reason.UNAVAILABLE, "The authentication service gave no answer.", 1)


class Verdict(NamedTuple):
    status: int
    headers: list[Header]
    body: bytes

    @property
    def admits(self) -> bool:
        return 200 <= self.status <= 299


class AuthClient:
    """A worker's connections to all authentication services."""

    def __init__(self) -> None:
        self._quiet_until = 0.0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, limit_per_host=_CONNECTIONS),
            # One user's cookies must never go out with another's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None),
            skip_auto_headers=("accept", "accept-encoding", "user-agent"),
            max_line_size=2**16,
            max_field_size=2**16,
        )

    def filter_for(self, route: RouteConfig) -> FilterFactory:
        return partial(ForwardAuthFilter, AuthService(route, self))

    async def ask(self, url: str, headers: Headers, app: str) -> Verdict | None:
        """None if the service gives no usable answer."""
        texts = [(name.decode(), value.decode(errors="replace")) for name, value in headers]
        try:
            async with self._session.get(url, headers=texts, allow_redirects=False) as response:
                body = b""
                async for piece in response.content.iter_any():
                    body += piece
                    if len(body) > MAX_BODY:
                        return self._no_answer(app, f"its body is over {MAX_BODY} bytes")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Only the error's type is logged, because its text may quote credentials.
            return self._no_answer(app, type(error).__name__)
        if not 200 <= response.status <= 599:
            return self._no_answer(app, f"its status is {response.status}")
        answered = [(bytes(name).lower(), bytes(value)) for name, value in response.raw_headers]
        return Verdict(response.status, answered, body)

    async def close(self) -> None:
        await self._session.close()

    def _no_answer(self, app: str, cause: str) -> Verdict | None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            logger.warning("The authentication service of %s gives no answer: %s.", app, cause)
        return None


class AuthService:
    """One application's authentication service, and what to ask it."""

    def __init__(self, route: RouteConfig, client: AuthClient) -> None:
        assert route.settings.forward_auth is not None
        self.settings = route.settings.forward_auth
        self.client = client
        self.copied = {_dashed(name.lower().encode()) for name in self.settings.copy_headers}
        self.waiting: Tasks = set()
        self._hosts = route.settings.hosts

    def question(self, request: Request, path: str) -> list[Header]:
        """The client's headers, and what it asked for, under Traefik's names and nginx's."""
        host = authority(request)
        if request.protocol == GRPC:
            path = request.prefix + request.method
        if self._hosts:
            # A client could otherwise pick the name for which the service's rules are mildest.
            host = host if host_name(request) in self._hosts else self._hosts[0]
            path = path[len(request.prefix) :] or "/"
        # The path is encoded afresh, so that a rule for /admin also holds for /%61dmin.
        uri = quote(request.root_path + path, _PLAIN_IN_PATHS)
        if request.query:
            uri += "?" + quote(request.query, _PLAIN_IN_PATHS + "%;?[]")
        method = "POST" if request.protocol == GRPC else request.method
        scheme = request.unverified.peer_scheme if request.unverified else request.scheme
        is_secure = scheme in ("https", "wss") or request.is_grpc_over_tls
        scheme, host = "https" if is_secure else "http", quote(host, ":[]")
        ours = {
            b"x-forwarded-method": method,
            b"x-forwarded-proto": scheme,
            b"x-forwarded-host": host,
            b"x-forwarded-uri": uri,
            b"x-forwarded-for": client_host(request),
            b"x-real-ip": client_host(request),
            b"x-original-method": method,
            b"x-original-uri": uri,
            b"x-original-url": f"{scheme}://{host}{uri}",
        }
        if request.protocol == GRPC:
            # The client's metadata may name no application, or the source of a split.
            ours[b"application"] = request.info.app
        elif request.model_id and _MODEL_HEADERS[0] not in self.copied:
            ours |= dict.fromkeys(_MODEL_HEADERS, request.model_id)
        theirs = [
            header
            for header in headers_with_jwts(request)
            if (name := _dashed(header[0])) not in ours and self._is_sent(name)
        ]
        return theirs + [(name, value.encode()) for name, value in ours.items()]

    def _is_sent(self, name: bytes) -> bool:
        if name in _NOT_SENT or name.startswith(_NOT_SENT_STARTS) or name.endswith(b"-bin"):
            return False
        # A client must not supply a header that the service is to set, except for its credentials.
        return name not in self.copied or name in (b"authorization", b"cookie")


class ForwardAuthFilter(WaitingFilter):
    def __init__(self, auth: AuthService, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._auth = auth
        self._cookies: list[Header] = []

    def on_request_head(self) -> bool | None:
        auth, request = self._auth, self.request
        if is_ambiguous(request.path):
            self.exchange.fail(AMBIGUOUS_PATH)
            return None
        # The service might check one of them, and the application believe the other.
        if sum(name == b"authorization" for name, _ in request.headers) > 1:
            self.exchange.fail(_TWO_CREDENTIALS)
            return None
        return self.hold(self._ask(), auth.settings.timeout, auth.waiting, self._on_verdict)

    async def _ask(self) -> Verdict | None:
        """A path that may mean a file must be admitted both with and without its final slash."""
        path = self.request.path
        verdict = await self._ask_about(path)
        if verdict and verdict.admits and has_slash_after_file(path):
            for_file = await self._ask_about(path[:-1])
            if not (for_file and for_file.admits):
                return for_file
        return verdict

    async def _ask_about(self, path: str) -> Verdict | None:
        auth, request = self._auth, self.request
        question = auth.question(request, path)
        if request.header(b"cookie") is not None and not self._may_use_cookies():
            question = [header for header in question if header[0] != b"cookie"]
        return await auth.client.ask(auth.settings.url, question, request.info.app)

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        return [*headers, *self._cookies] if self._cookies else headers

    def _may_use_cookies(self) -> bool:
        """A browser adds the user's session also to requests that another site makes."""
        # After a split, the source's CORS rules count too.
        routes = filter(None, (self.exchange.route, self.exchange.source))
        return any(may_use_cookies(self.request, route.settings.cors) for route in routes)

    def _on_verdict(self, verdict: Verdict | None) -> None:
        if verdict is None:
            self.exchange.fail(_NO_ANSWER)
        elif verdict.admits:
            copied, headers = self._auth.copied, self.request.headers
            headers[:] = [header for header in headers if _dashed(header[0]) not in copied]
            headers += [header for header in verdict.headers if _dashed(header[0]) in copied]
            # The service may have renewed the user's session, so its cookies go to the client.
            self._cookies = [header for header in verdict.headers if header[0] == b"set-cookie"]
            self.exchange.router.headers.read_steering(self.request)
            self.exchange.resume()
        else:
            headers = [header for header in verdict.headers if header[0] not in _NOT_RETURNED]
            details = f"The authentication service answered {verdict.status}."
            self.answer(verdict.status, headers, verdict.body, details)


def _dashed(name: bytes) -> bytes:
    """Many frameworks read an underscore as a dash."""
    return name.replace(b"_", b"-")
