"""Admits only the addresses on an application's list."""

from gateway.base.errors import Failure, Reason
from gateway.proxy.exchange import Exchange
from gateway.proxy.route import RouteConfig

_NOT_ALLOWED = Failure(Reason.FORBIDDEN, "This address may not use this application.")


def check_address(route: RouteConfig, exchange: Exchange) -> None:
    if not route.allows_address(exchange.request):
        exchange.fail(_NOT_ALLOWED)
