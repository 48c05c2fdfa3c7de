"""Holds each address to its requests a second."""

import functools

from gateway.base.errors import Failure, Reason
from gateway.base.rates import Buckets, HashedLimit
from gateway.proxy.client_address import client_host, subscriber
from gateway.proxy.exchange import Exchange


# Only a short cut: the levels are in shared memory. One cache, so its size is not per application.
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
