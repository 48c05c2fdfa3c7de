"""Admits only the addresses on an application's list."""

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.route import RouteConfig

# Refuses HTTP while the cluster expects HTTPS and the gateway has no certificate for it.

PLAINTEXT_REFUSED = Failure(
    Reason.UNAVAILABLE,
    "Serve is set up for HTTPS, and the gateway cannot load its certificate. Give the gateway's "
    "configuration a `tls` section, or `tls: off`.",
)


class RefusePlaintextFilter(Filter):
    def on_request_head(self) -> None:
        if self.request.protocol != GRPC:
            self.exchange.fail(PLAINTEXT_REFUSED)


_NOT_ALLOWED = Failure(Reason.FORBIDDEN, "This address may not use this application.")


def check_address(route: RouteConfig, exchange: Exchange) -> None:
    if not route.allows_address(exchange.request):
        exchange.fail(_NOT_ALLOWED)
