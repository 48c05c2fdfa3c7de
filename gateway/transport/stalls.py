"""The one rule for a client that is too slow, in every protocol and in either direction."""

from gateway.base.errors import Failure, Reason
from gateway.config.limits import Limits

SLOW_SENDER = Failure(Reason.SLOW_CLIENT, "The request's body arrived too slowly.")
SLOW_READER = Failure(Reason.SLOW_CLIENT, "The response was read too slowly.")


class StallClock:
    """Times one direction. Its owner looks about once a second, so requests need no timers."""

    __slots__ = ("_progress", "_since")

    def __init__(self) -> None:
        self._since: float | None = None
        self._progress = 0

    def stop(self) -> None:
        """Nothing is expected of the client for now."""
        self._since = None

    def has_stalled(self, now: float, progress: int, limits: Limits) -> bool:
        """For a client that we are waiting for. `progress` is all the bytes that it has moved."""
        expected = limits.min_bytes_per_second * limits.stall_timeout
        if self._since is None or progress - self._progress >= max(expected, 1):
            self._since, self._progress = now, progress
        return now - self._since >= limits.stall_timeout
