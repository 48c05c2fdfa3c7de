"""Holds each caller to its requests a second, and to its number of open requests."""

from gateway.base.caller import Caller
from gateway.base.concurrency import Concurrency
from gateway.base.errors import Failure, Reason
from gateway.base.stream import Headers
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter


def limit_caller(exchange: Exchange) -> Filter | None:
    caller = exchange.request.caller
    if caller is None or (caller.requests is None and caller.concurrency is None):
        return None
    return RateLimitFilter(caller, exchange)


class RateLimitFilter(Filter):
    def __init__(self, caller: Caller, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._caller = caller
        self._acquired: Concurrency | None = None

    def on_request_head(self) -> None:
        caller = self._caller
        # First, so that a request that is refused here uses none of the rate.
        if caller.concurrency is not None:
            if not caller.concurrency.acquire():
                message = f"{caller.title} has too many requests open."
                self.exchange.fail(Failure(Reason.RATE_LIMITED, message, retry_after=1))
                return
            self._acquired = caller.concurrency
        if caller.requests is not None and (wait := self.request.take_once(caller.requests)):
            message = f"{caller.title} is over its request rate."
            self.exchange.fail(Failure(Reason.RATE_LIMITED, message, wait))

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        if self._caller.requests is None:
            return headers
        ours = self._caller.requests.headers(b"requests")
        # An application that relays another API's answer may carry that API's figures.
        for name, _ in headers:
            if name.lower().startswith(b"x-ratelimit-"):
                names = dict(ours)
                return [header for header in headers if header[0].lower() not in names] + ours
        return [*headers, *ours]

    def on_end(self) -> None:
        if self._acquired is not None:
            self._acquired.release()
