"""Holds each caller to its requests a second."""

from gateway.base.errors import Failure, Reason
from gateway.proxy.filter import Filter


class RateLimitFilter(Filter):
    def on_request_head(self) -> None:
        caller = self.request.caller
        if caller is not None and caller.requests is not None and (wait := caller.requests.take()):
            message = f"The key {caller.name} is over its request rate."
            self.exchange.fail(Failure(Reason.RATE_LIMITED, message, wait))
