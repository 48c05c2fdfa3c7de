"""The requests that wait for one deployment.

Higher priorities leave first. No priority starves: one that has been passed over eight times goes
next, and a full queue keeps one place for each priority. Within a priority, callers take turns, and
each caller's requests are first in, first out.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .pool import Waiter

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


class _Line:
    """The waiters of one priority."""

    def __init__(self) -> None:
        self.size = 0
        self.by_caller: OrderedDict[str, list[Waiter]] = OrderedDict()  # in order of their turns
        self._newest = 0

    def add(self, waiter: Waiter) -> None:
        waiters = self.by_caller.setdefault(waiter.caller_name, [])
        self.size += 1
        if waiter.arrival > self._newest:
            self._newest = waiter.arrival
            waiters.append(waiter)
        else:
            # It comes back from a replica, so its caller has not had that turn after all.
            insort(waiters, waiter, key=_arrival)
            self.by_caller.move_to_end(waiter.caller_name, last=False)

    def remove(self, waiter: Waiter) -> bool:
        waiters = self.by_caller.get(waiter.caller_name, [])
        index = bisect_left(waiters, waiter.arrival, key=_arrival)
        if index == len(waiters) or waiters[index] is not waiter:
            return False
        del waiters[index]
        self.size -= 1
        if not waiters:
            del self.by_caller[waiter.caller_name]
        return True

    def first(self) -> Waiter:
        return next(iter(self.by_caller.values()))[0]

    def end_turn(self, caller_name: str) -> None:
        if caller_name in self.by_caller:
            self.by_caller.move_to_end(caller_name)

    def longest_backlog(self) -> list[Waiter]:
        return max(reversed(self.by_caller.values()), key=len)


class WaitQueue:
    __slots__ = ("_lines", "_passed_over", "size")

    def __init__(self) -> None:
        self.size = 0
        self._lines = [_Line() for _ in PRIORITIES]
        self._passed_over = [0] * len(PRIORITIES)

    def __iter__(self) -> Iterator[Waiter]:
        for line in self._lines:
            for waiters in line.by_caller.values():
                yield from waiters

    def add(self, waiter: Waiter) -> None:
        """A waiter that comes back from a replica gets its old place."""
        self._lines[waiter.priority].add(waiter)
        self.size += 1

    def remove(self, waiter: Waiter) -> bool:
        if was_here := self._lines[waiter.priority].remove(waiter):
            self.size -= 1
        return was_here

    def take(self, waiter: Waiter) -> bool:
        """Remove a waiter that gets a slot, which ends its caller's turn."""
        if was_here := self.remove(waiter):
            self._lines[waiter.priority].end_turn(waiter.caller_name)
        return was_here

    def peek(self) -> Waiter:
        high, normal, low = self._lines
        if low.size and self._passed_over[LOW] >= _MAX_PASSED_OVER:
            return low.first()
        if normal.size and self._passed_over[NORMAL] >= _MAX_PASSED_OVER:
            return normal.first()
        return (high if high.size else normal if normal.size else low).first()

    def pop(self) -> Waiter:
        waiter = self.peek()
        for priority, line in enumerate(self._lines):
            waits = line.size and priority != waiter.priority
            self._passed_over[priority] = self._passed_over[priority] + 1 if waits else 0
        self.take(waiter)
        return waiter

    def displace_for(self, newcomer: Waiter) -> Waiter | None:
        """Remove the waiter that must leave a full queue to let `newcomer` in, if one must."""
        own, lower = self._lines[newcomer.priority], self._lines[newcomer.priority + 1 :]
        lines = [line for line in (lower if own.size else self._lines) if line.size > 1]
        if not lines and not own.size:
            # The queue is too short to keep a place for each priority.
            lines = [line for line in lower if line.size]
        if lines:
            backlog = lines[-1].longest_backlog()
        elif own.size:
            backlog = own.longest_backlog()
            if len(backlog) <= len(own.by_caller.get(newcomer.caller_name, ())) + 1:
                return None
        else:
            return None
        displaced = backlog[-1]
        self.remove(displaced)
        return displaced
