"""Refuses HTTP while the cluster expects HTTPS and the gateway has no certificate for it."""

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC
from gateway.proxy.filter import Filter

PLAINTEXT_REFUSED = Failure(
    Reason.UNAVAILABLE,
    "Serve is set up for HTTPS, and the gateway cannot load its certificate. Give the gateway's "
    "configuration a `tls` section, or `tls: off`.",
)


class RefusePlaintextFilter(Filter):
    def on_request_head(self) -> None:
        if self.request.protocol != GRPC:
            self.exchange.fail(PLAINTEXT_REFUSED)
