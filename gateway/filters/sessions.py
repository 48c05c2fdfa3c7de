"""Sends each request of a session to the replica that began the session.

The gateway keeps no table of sessions. The client carries a tag of the replica, either at the end
of the id that the application issued, or in a cookie. So any worker of any gateway can find that
replica, also after a restart. A tag is only ever compared with those of the route's own replicas,
so a forged one reaches no other application.
"""

import asyncio
import re
from collections.abc import Collection
from itertools import product

from gateway.base.errors import SESSION_ENDED
from gateway.base.request import HTTP
from gateway.base.stream import Headers
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import HOLD, Filter
from gateway.proxy.headers import MCP_SESSION, split_tag, with_tag
from gateway.proxy.router import RouteConfig
from gateway.routing.replica import tag_of
from gateway.transport.link_request import UpstreamRequest

# Another gateway may have heard of a new replica before this one, so an unknown tag is looked up
# again for a moment before its session counts as ended.
_LOOKUPS, _LOOKUP_SECONDS = 10, 0.1


class SessionFilter(Filter):
    def __init__(self, route: RouteConfig, exchange: Exchange) -> None:
        super().__init__(exchange)
        sticky = route.settings.sticky
        self._route = route
        self._header = sticky.header.lower().encode() if sticky and sticky.header else None
        self._cookie = sticky.cookie.encode() if sticky and sticky.cookie else None
        self._tags: Collection[bytes] = ()
        self._timer: asyncio.TimerHandle | None = None

    def on_request_head(self) -> bool | None:
        request = self.request
        self._tags = self._take_tags()
        if not self._tags and self._cookie:
            self._tags, request.may_leave_home = self._cookie_tags(self._cookie), True
        if not self._tags or self._find_home():
            return None
        self._look_later(_LOOKUPS)
        return HOLD

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        replica_id, upstream = self.request.info.replica_id, self.exchange.upstream
        route = self.exchange.route
        # The fallback names no replica, and a model's server is not one of the route's own.
        pools = self.exchange.router.table.ingress_pools(route.app.name) if route else ()
        if self.exchange.failure or not any(replica_id in pool.replicas for pool in pools):
            return headers
        if isinstance(upstream, UpstreamRequest) and self._is_mcp_listener(status, headers):
            upstream.give_up_slot()
        if self._header and self._header != MCP_SESSION:  # The exchange tags that one itself.
            return with_tag(headers, self._header, replica_id)
        if self._cookie and (tag := tag_of(replica_id)) not in self._tags:
            return [*headers, (b"set-cookie", b"%s=%s%s" % (self._cookie, tag, self._attributes()))]
        return headers

    def on_end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _take_tags(self) -> list[bytes]:
        """Gives the application back the ids that it issued."""
        tags, headers = [], self.request.headers
        for place, (name, value) in enumerate(headers):
            if name in (MCP_SESSION, self._header) and (parts := split_tag(value)):
                headers[place] = (name, parts[0])
                tags.append(parts[1])
        if tags:
            self.exchange.router.headers.read_steering(self.request)
        return tags

    def _cookie_tags(self, name: bytes) -> set[bytes]:
        # A browser sends the name twice if an application at a shorter prefix has set it too.
        cookies = b";".join(value for key, value in self.request.headers if key == b"cookie")
        return set(re.findall(rb"(?:^|;) *%s=([0-9a-f]{16})\b" % re.escape(name), cookies))

    def _find_home(self) -> bool:
        route, request = self._route, self.request
        # A split may have sent the session's first request to any of its applications.
        for name in (route.app.name, *route.settings.split):
            other = self.exchange.router.route(name)
            if other is None or (name != route.app.name and not other.is_open_to(request)):
                continue
            for pool, tag in product(self.exchange.router.table.ingress_pools(name), self._tags):
                if replica := pool.by_tag.get(tag):
                    request.home, request.home_app = replica.id, name
                    return True
        return False

    def _look_later(self, lookups: int) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_LOOKUP_SECONDS, self._look_again, lookups - 1)

    def _look_again(self, lookups: int) -> None:
        if self._find_home() or (not lookups and self.request.may_leave_home):
            self.exchange.resume()
        elif lookups:
            self._look_later(lookups)
        else:
            self.exchange.fail(SESSION_ENDED)

    def _is_mcp_listener(self, status: int, headers: Headers) -> bool:
        """Whether this is the stream that an MCP client keeps open for the server's notices.

        It is idle for as long as the session lasts, so five of them would fill a replica. Only
        the application's answer counts, or any client could get round `max_ongoing_requests`.
        """
        if (self.request.protocol, self.request.method, status) != (HTTP, "GET", 200):
            return False
        found = {name.lower(): value for name, value in headers}
        is_stream = found.get(b"content-type", b"").startswith(b"text/event-stream")
        return is_stream and MCP_SESSION in found

    def _attributes(self) -> bytes:
        request = self.request
        path = "/" if request.by_host else request.root_path + self._route.app.prefix or "/"
        secure = "; Secure" if request.scheme in ("https", "wss") else ""
        return f"; Path={path}; HttpOnly; SameSite=Lax{secure}".encode()
