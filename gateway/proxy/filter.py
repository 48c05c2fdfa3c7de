"""Filters, and the chain that takes one request through them.

A filter is made for one request, so its attributes are that request's state. The request passes
the filters in order, and the response in reverse. A filter that was not reached sees nothing.
"""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final

from gateway.base.stream import Headers

if TYPE_CHECKING:
    from gateway.proxy.exchange import Exchange

logger = logging.getLogger(__name__)

HOLD: Final = True


class Filter:
    """Each phase does nothing by default. Any may call the exchange's `respond` or `fail`."""

    # Whether a subclass overrides these phases. The exchange skips those that no filter has.
    sees_request_body = sees_response_body = sees_dispatch = False

    def __init_subclass__(cls) -> None:
        cls.sees_request_body = cls.on_request_body is not Filter.on_request_body
        cls.sees_response_body = cls.on_response_body is not Filter.on_response_body
        cls.sees_dispatch = cls.on_dispatch is not Filter.on_dispatch

    def __init__(self, exchange: "Exchange") -> None:
        self.exchange = exchange
        self.request = exchange.request

    def on_request_head(self) -> bool | None:
        """Return `HOLD` to stop here until `exchange.resume()`. The body still arrives."""
        return None

    def on_request_body(self, data: bytes, end_stream: bool) -> bytes | None:
        """Return what goes on, or None to keep it back."""
        return data

    def on_dispatch(self) -> None:
        """The request has passed every filter, and is on its way to a replica."""

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        """Also sees the gateway's own error responses, for which `exchange.failure` is set."""
        return headers

    def on_response_body(self, data: bytes, end_stream: bool) -> bytes | None:
        """Return what goes on, or None to keep it back. The head leaves with the first piece."""
        return data

    def on_end(self) -> None:
        """Called exactly once, however the request ended, and before it is recorded."""


# It returns None if the request needs no filter object, as when a check of the head is enough.
FilterFactory = Callable[["Exchange"], Filter | None]


class FilterChain:
    __slots__ = (
        *("_filters", "_waiting", "reached"),
        *("sees_dispatch", "sees_request_body", "sees_response_body"),
    )

    def __init__(self, factories: Sequence[FilterFactory]) -> None:
        self.reached = 0  # how many filters have seen the request's head
        # Whether any of those filters has these phases.
        self.sees_request_body = self.sees_response_body = self.sees_dispatch = False
        self._filters: list[Filter] = []
        self._waiting = iter(factories)  # those that the request has not reached

    def replace_rest(self, factories: Sequence[FilterFactory]) -> None:
        self._waiting = iter(factories)

    def request_head(self, exchange: "Exchange") -> bool:
        """Go on from where the chain stopped. Returns whether a filter holds the request."""
        while not exchange.ended and (make := next(self._waiting, None)):
            if (made := make(exchange)) is not None:
                self._filters.append(made)
                self.reached += 1
                if made.sees_request_body:
                    self.sees_request_body = True
                if made.sees_response_body:
                    self.sees_response_body = True
                if made.sees_dispatch:
                    self.sees_dispatch = True
                if made.on_request_head():
                    return True
        return False

    def request_body(self, data: bytes, end_stream: bool, skip: int) -> bytes | None:
        for each in self._filters[skip:]:
            passed = each.on_request_body(data, end_stream)
            if passed is None or each.exchange.ended:
                return None
            data = passed
        return data

    def dispatch(self) -> None:
        for each in self._filters:
            each.on_dispatch()

    def response_head(self, status: int, headers: Headers) -> Headers:
        for each in reversed(self._filters):
            headers = each.on_response_head(status, headers)
        return headers

    def response_body(self, data: bytes, end_stream: bool) -> bytes | None:
        for each in reversed(self._filters):
            passed = each.on_response_body(data, end_stream)
            if passed is None:
                return None
            data = passed
        return data

    def end(self) -> None:
        # Emptied, because each filter refers to the exchange that refers to this chain.
        filters, self._filters = self._filters, []
        while filters:
            each = filters.pop()
            try:
                each.on_end()
            except Exception:
                logger.exception("%s failed at the end of a request.", type(each).__name__)
