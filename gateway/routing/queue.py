"""The requests that wait for one deployment.

Each priority is first in, first out, and higher ones leave first. No priority starves: one that
has been passed over eight times goes next, and each can always keep one place in the queue.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

HIGH, NORMAL, LOW = range(3)
PRIORITIES = {"high": HIGH, "normal": NORMAL, "low": LOW}
_MAX_PASSED_OVER = 8
_arrival = attrgetter("arrival")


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
