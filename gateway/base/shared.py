"""The memory that a gateway's workers share. Its size is fixed, and only used pages cost any."""

import fcntl
import hashlib
import mmap
import os
import time
from collections.abc import Callable

MAX_KEYS = 10_000
BUCKET_CELLS = 4
COUNTERS = 2**16  # in each worker's row

_HASHED_BUCKETS = 2**16
_MARKS = 2**16
_LABELS = 200
_ROWS = 256
# In doubles: the keys' buckets, two tables of buckets, marks, labels, and how many rows are in use.
_PARTS = (2 * MAX_KEYS * BUCKET_CELLS, *[_HASHED_BUCKETS * BUCKET_CELLS] * 2, _MARKS, _LABELS, 1)
_ROWS_START = 8 * sum(_PARTS)
BUCKETS_SIZE = _ROWS_START + 4 * COUNTERS * _ROWS


def fingerprint(data: bytes) -> int:
    """The same in every worker, never 0, and small enough for a double to hold exactly."""
    return (int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big") >> 12) + 1


class Buckets:
    def __init__(self, descriptor: int = -1, clock: Callable[[], float] = time.monotonic) -> None:
        """`descriptor` is the file that the workers share; -1 for a process on its own."""
        self.clock = clock
        memory = memoryview(mmap.mmap(descriptor, BUCKETS_SIZE))
        doubles, parts = memory[:_ROWS_START].cast("d"), []
        for size in _PARTS:
            parts.append(doubles[:size])
            doubles = doubles[size:]
        # Addresses have a table of their own, so that a flood of them displaces no caller.
        self.cells, self.callers, self.addresses, self._marks, self._labels, self._in_use = parts
        self._counters = memory[_ROWS_START:].cast("i")
        row = _claim_row(descriptor) if descriptor >= 0 else 0
        self.own_counters = self._counters[row * COUNTERS : (row + 1) * COUNTERS]
        if self._in_use[0] > row:
            # The requests that a dead worker counted here ended with it.
            self.own_counters.cast("B")[:] = bytes(4 * COUNTERS)
        self._rows = row + 1
        self.announce_row()

    def announce_row(self) -> None:
        """Repeated before each use, because workers that start together may overwrite it."""
        if self._in_use[0] < self._rows:
            self._in_use[0] = self._rows

    def total(self, counter: int) -> int:
        """One counter's sum over all workers."""
        return sum(self._counters[counter : int(self._in_use[0]) * COUNTERS : COUNTERS])

    def is_marked(self, mark: int) -> bool:
        return self._marks[mark % _MARKS] == mark

    def mark(self, mark: int) -> None:
        """Remember a fingerprint, until another takes its place."""
        self._marks[mark % _MARKS] = mark

    def claim_label(self, name: str) -> bool:
        """Whether this name is among the first few, which may be a metric's label."""
        labels, wanted = self._labels.tolist(), fingerprint(name.encode())
        if wanted in labels:
            return True
        if 0 not in labels:
            return False
        self._labels[labels.index(0)] = wanted
        return True


def _claim_row(descriptor: int) -> int:
    """The kernel drops a process's lock when it dies, which frees its row for its successor."""
    for row in range(_ROWS):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
        except (BlockingIOError, PermissionError):
            continue
        return row
    return os.getpid() % _ROWS
