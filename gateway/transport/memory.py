"""A worker's one account of the bytes that it holds for clients, in every protocol.

Whatever keeps a client's bytes past the call that brought them is a holder, and tells the account
how many it has now. There are three budgets: for requests, for those of them that are queued, and
for responses. When one is exceeded, its largest holder is shed, which ends that request. So a
small request is never refused because another client holds too much.
"""

import ctypes
import os
from typing import Protocol

from gateway.base.errors import TOO_MANY_QUEUED_BYTES, Failure, Reason
from gateway.config.schema import MIB, Limits

TOO_MANY_REQUEST_BYTES = Failure(
    Reason.OVERLOADED, "Request dropped because unfinished requests fill the gateway.", 1
)
TOO_MANY_RESPONSE_BYTES = Failure(
    Reason.OVERLOADED, "Request dropped because unread responses fill the gateway.", 1
)
SHED = (TOO_MANY_QUEUED_BYTES, TOO_MANY_REQUEST_BYTES, TOO_MANY_RESPONSE_BYTES)
# What Python spends on an item beside its bytes. Without it, empty messages would be free.
ITEM_COST = 48
# Beside the largest message, there is room for heads and for other requests' pieces in flight.
_HEADROOM = 8 * MIB


class Holder(Protocol):
    def shed(self, failure: Failure) -> None:
        """End the request and drop its bytes. The account has already forgotten them."""


class BufferAccount:
    """Report a larger size last: it may end any request at once, including the caller's.

    Reporting a smaller size never ends a request.
    """

    __slots__ = (
        "_limits",
        "_queued",
        "_requests",
        "_responses",
        "max_request_bytes",
        "max_websocket_reply",
        "queued_bytes",
        "request_bytes",
        "requests_shed",
        "response_bytes",
    )

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.request_bytes = self.response_bytes = 0
        self.queued_bytes = 0  # the part of `request_bytes` that waits for a replica
        self.requests_shed = 0
        self._requests: dict[Holder, int] = {}
        self._queued: dict[Holder, int] = {}
        self._responses: dict[Holder, int] = {}

    @property
    def limits(self) -> Limits:
        return self._limits

    @limits.setter
    def limits(self, limits: Limits) -> None:
        self._limits = limits
        self.max_request_bytes = _HEADROOM + max(
            limits.max_queued_bytes, limits.max_grpc_message, limits.max_websocket_message
        )
        # The response budget never sheds a lone holder, so one message needs its own limit.
        self.max_websocket_reply = max(limits.total_response_buffer, limits.max_websocket_message)

    def hold_request(self, holder: Holder, size: int, queued: bool = False) -> None:
        """`holder` now has `size` bytes from its client; 0 releases them.

        `queued` is for a body that waits for a replica, which `max_queued_bytes` also bounds.
        """
        growth = _update(self._requests, holder, size)
        self.request_bytes += growth
        if queued or holder in self._queued:
            queued_growth = _update(self._queued, holder, size if queued else 0)
            self.queued_bytes += queued_growth
            while queued_growth > 0 and self._queued:
                if self.queued_bytes <= self._limits.max_queued_bytes:
                    break
                self._shed_request(_largest(self._queued, holder), TOO_MANY_QUEUED_BYTES)
        while growth > 0 and self.request_bytes > self.max_request_bytes:
            self._shed_request(_largest(self._requests, holder), TOO_MANY_REQUEST_BYTES)

    def hold_response(self, holder: Holder, size: int) -> None:
        """`holder` now has `size` bytes for its client; 0 releases them."""
        responses = self._responses
        growth = _update(responses, holder, size)
        self.response_bytes += growth
        # A lone holder is not shed, so that one message may be larger than the budget.
        while growth > 0 and len(responses) > 1:
            if self.response_bytes <= self._limits.total_response_buffer:
                break
            largest = _largest(responses, holder)
            self.response_bytes -= responses.pop(largest)
            largest.shed(TOO_MANY_RESPONSE_BYTES)

    def has_room(self, buffered: int) -> bool:
        """Whether a response that has `buffered` bytes waiting for its client may run on."""
        # Half is kept for what replicas have already been allowed to send.
        return (
            buffered < self._limits.response_buffer
            and self.response_bytes < self._limits.total_response_buffer // 2
        )

    def _shed_request(self, holder: Holder, failure: Failure) -> None:
        self.requests_shed += 1
        self.hold_request(holder, 0)
        holder.shed(failure)


def resident_bytes() -> int | None:
    """This process's resident memory, or None outside Linux."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None


def return_freed_memory() -> None:
    """Give freed memory back to the kernel. glibc would keep each thread's peak for that thread."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _update(sizes: dict[Holder, int], holder: Holder, size: int) -> int:
    """Returns the growth."""
    before = sizes.pop(holder, 0)
    if size:
        sizes[holder] = size
    return size - before


def _largest(sizes: dict[Holder, int], newcomer: Holder) -> Holder:
    """A tie goes against the newcomer, because it has waited least."""
    most = max(sizes.values())
    if sizes.get(newcomer) == most:
        return newcomer
    return next(holder for holder, size in sizes.items() if size == most)
