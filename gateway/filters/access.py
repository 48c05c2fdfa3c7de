"""The cheap guards: plain HTTP, an application's list of addresses, and limits on requests."""

import functools

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, Concurrency, HashedLimit
from gateway.base.request import GRPC
from gateway.base.stream import Headers
from gateway.proxy.client_address import client_host, subscriber
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.router import RouteConfig

PLAINTEXT_REFUSED = Failure(
    Reason.UNAVAILABLE,
    "Serve is set up for HTTPS, and the gateway cannot load its certificate. Give the gateway's "
    "configuration a `tls` section, or `tls: off`.",
)
_NOT_ALLOWED = Failure(Reason.FORBIDDEN, "This address may not use this application.")
_RATE_HEADERS = frozenset(
    b"x-ratelimit-%s-requests" % part for part in (b"limit", b"remaining", b"reset")
)


def refuse_plaintext(exchange: Exchange) -> None:
    """Refuses HTTP while the cluster expects HTTPS and the gateway has no certificate for it."""
    if exchange.request.protocol != GRPC:
        exchange.fail(PLAINTEXT_REFUSED)


def check_address(route: RouteConfig, exchange: Exchange) -> None:
    if not route.allows_address(exchange.request):
        exchange.fail(_NOT_ALLOWED)


# A limit's state is in shared memory, so dropping an entry from this cache loses nothing.
@functools.lru_cache(8192)
def address_limit(
    buckets: Buckets, scope: str, per_second: float, burst: float, host: str
) -> HashedLimit:
    return HashedLimit(buckets, buckets.addresses, per_second, burst, f"{scope} {subscriber(host)}")


def limit_address(
    buckets: Buckets, app: str, per_second: float, burst: float, exchange: Exchange
) -> None:
    request = exchange.request
    limit = address_limit(buckets, app, per_second, burst, client_host(request))
    if wait := request.take_once(limit):
        exchange.fail(Failure(Reason.RATE_LIMITED, "This address is over its request rate.", wait))


def limit_caller(exchange: Exchange) -> Filter | None:
    caller = exchange.request.caller
    if caller is None or (caller.requests is None and caller.concurrency is None):
        return None
    return RateLimitFilter(exchange)


class RateLimitFilter(Filter):
    """Holds a caller to its requests a second, and to its number of open requests."""

    _acquired: Concurrency | None = None

    def on_request_head(self) -> None:
        caller = self.request.caller
        assert caller is not None
        # Concurrency comes first, so that a request that it refuses uses none of the rate.
        if caller.concurrency is not None:
            if not caller.concurrency.acquire():
                message = f"{caller.title} has too many requests open."
                self.exchange.fail(Failure(Reason.RATE_LIMITED, message, retry_after=1))
                return
            self._acquired = caller.concurrency
        if caller.requests is not None and (wait := caller.requests.take()):
            message = f"{caller.title} is over its request rate."
            self.exchange.fail(Failure(Reason.RATE_LIMITED, message, wait))

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        caller = self.request.caller
        if caller is None or caller.requests is None:
            return headers
        # An application that relays another API's answer may carry that API's figures.
        for name, _ in headers:
            if name.lower() in _RATE_HEADERS:
                headers = [header for header in headers if header[0].lower() not in _RATE_HEADERS]
                break
        return [*headers, *caller.requests.headers(b"requests")]

    def on_end(self) -> None:
        if self._acquired is not None:
            self._acquired.release()
