"""Keeps a long queue from serving only clients that are about to leave.

Under lasting overload, the wait grows until it equals the clients' own timeout. Then each request
starts just before it is cancelled, and none finishes. So once that is seen, those who have waited
half as long are refused, until the overload ends.
"""

from collections.abc import Callable

# The score climbs only while more than this share of the starts from the queue is wasted.
_TOLERATED_WASTE = 0.25
_ALARM = 8
# The queue is blamed only if it took this share of the client's time.
_WAIT_TO_BLAME = 0.2
_MEMORY_SECONDS = 2.0
# One client that drops all its connections at once is not an overload.
_LASTING_SECONDS = 1.0
# Bounds on what impatient clients can cost patient ones.
_SHORTEST_WAIT = 0.1
_LONGEST_ALARM = 60.0


class AdaptiveQueueTimeout:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._score = 0.0
        self._scoring_since = self._alarmed_at = 0.0
        self._longest_wait = 0.0
        self._until = 0.0  # zero while there is no limit

    def is_overdue(self, submitted_at: float) -> bool:
        """Whether the first in the queue should be refused."""
        if not self._until:
            return False
        now = self._clock()
        if now > self._until or now > self._alarmed_at + _LONGEST_ALARM:
            self._until = 0.0
        elif now - submitted_at > self._longest_wait:
            self._until = now + self._longest_wait + _MEMORY_SECONDS
            return True
        return False

    def started(self) -> None:
        """A request has gone from the queue to a replica."""
        if self._score > 0:
            self._score -= _TOLERATED_WASTE

    def abandoned(self, submitted_at: float, waited: float) -> None:
        """A request was cancelled after it had started, and before any answer."""
        now = self._clock()
        if waited <= _WAIT_TO_BLAME * (now - submitted_at):
            return
        if self._score <= 0:
            self._scoring_since = now
        self._score = min(self._score + 1, _ALARM)
        if self._score == _ALARM and now - self._scoring_since >= _LASTING_SECONDS:
            self._score, self._alarmed_at = 0.0, now
            self._longest_wait = max(waited / 2, _SHORTEST_WAIT)
            self._until = now + self._longest_wait + _MEMORY_SECONDS
