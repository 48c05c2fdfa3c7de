"""The requests that wait for one deployment.

Each priority is first in, first out, and higher ones leave first. No priority starves: one that
has been passed over eight times goes next, and a full queue keeps one place for each priority.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

HIGH, NORMAL, LOW = range(3)
PRIORITIES = {"high": HIGH, "normal": NORMAL, "low": LOW}
_MAX_PASSED_OVER = 8
_arrival = attrgetter("arrival")

# The score climbs only while more than this share of the requests from the queue is abandoned.
_TOLERATED_WASTE = 0.25
_OVERLOAD_SCORE = 8
# An abandoned request counts only if it spent this share of its time in the queue.
_WAIT_TO_BLAME = 0.2
# The timeout ends when it has rejected nothing for its own length and this much more.
_MEMORY_SECONDS = 2.0
# The score must climb for this long, because one client that drops its connections is no overload.
_LASTING_SECONDS = 1.0
# These two limit the harm that impatient clients can do to patient ones.
_SHORTEST_WAIT = 0.1
_LONGEST_OVERLOAD = 60.0


class AdaptiveQueueTimeout:
    """Keeps a long queue from serving only clients that are about to leave.

    Under lasting overload, the wait grows until it equals the clients' own timeout. Each request
    then starts just before it is cancelled, and none finishes. Such requests raise a score. When it
    is high, requests that have waited half as long as they did are rejected.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._score = 0.0
        self._scoring_since = self._overloaded_at = 0.0
        self._longest_wait = 0.0
        self._until = 0.0  # zero while there is no limit

    def is_overdue(self, submitted_at: float) -> bool:
        """Whether the first in the queue should be refused."""
        if not self._until:
            return False
        now = self._clock()
        if now > self._until or now > self._overloaded_at + _LONGEST_OVERLOAD:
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
        self._score = min(self._score + 1, _OVERLOAD_SCORE)
        if self._score == _OVERLOAD_SCORE and now - self._scoring_since >= _LASTING_SECONDS:
            self._score, self._overloaded_at = 0.0, now
            self._longest_wait = max(waited / 2, _SHORTEST_WAIT)
            self._until = now + self._longest_wait + _MEMORY_SECONDS


class Queued(Protocol):
    arrival: int
    priority: int


T = TypeVar("T", bound=Queued)


class WaitQueue(Generic[T]):
    def __init__(self) -> None:
        self.size = 0
        self._lines: list[list[T]] = [[] for _ in PRIORITIES]
        self._passed_over = [0] * len(PRIORITIES)

    def __iter__(self) -> Iterator[T]:
        return (waiter for line in self._lines for waiter in line)

    def add(self, waiter: T) -> None:
        """A waiter that comes back from a replica gets its old place."""
        line = self._lines[waiter.priority]
        if line and line[-1].arrival > waiter.arrival:
            insort(line, waiter, key=_arrival)
        else:
            line.append(waiter)
        self.size += 1

    def remove(self, waiter: T) -> bool:
        line = self._lines[waiter.priority]
        index = bisect_left(line, waiter.arrival, key=_arrival)
        if index == len(line) or line[index] is not waiter:
            return False
        del line[index]
        self.size -= 1
        return True

    def peek(self) -> T:
        high, normal, low = self._lines
        if low and self._passed_over[LOW] >= _MAX_PASSED_OVER:
            return low[0]
        if normal and self._passed_over[NORMAL] >= _MAX_PASSED_OVER:
            return normal[0]
        return (high or normal or low)[0]

    def pop(self) -> T:
        waiter = self.peek()
        for priority, line in enumerate(self._lines):
            waits = line and priority != waiter.priority
            self._passed_over[priority] = self._passed_over[priority] + 1 if waits else 0
        del self._lines[waiter.priority][0]
        self.size -= 1
        return waiter

    def displace_for(self, newcomer: T) -> T | None:
        """Remove the waiter that must leave a full queue to let `newcomer` in, if one must."""
        has_place = bool(self._lines[newcomer.priority])
        candidates = self._lines[newcomer.priority + 1 :] if has_place else self._lines
        for line in reversed(candidates):
            if len(line) > 1:
                self.size -= 1
                return line.pop()
        # The queue is too short to keep a place for each priority.
        for line in reversed(self._lines[newcomer.priority + 1 :]):
            if line and not has_place:
                self.size -= 1
                return line.pop()
        return None
