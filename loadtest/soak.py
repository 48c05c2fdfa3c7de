"""Follows the workers' memory through a long run, and judges whether it is flat."""

import contextlib
import statistics
import threading
import time
from collections.abc import Sequence

import psutil

MB = 10**6
# Clients that hold megabytes come and go, so only a larger rise than theirs is a trend.
_FLAT_MB = 16


class MemoryLog:
    def __init__(self, workers: Sequence[psutil.Process]) -> None:
        self.readings: list[tuple[float, float, int]] = []  # seconds, MB, descriptors
        self._workers = workers
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._read, daemon=True)

    def __enter__(self) -> "MemoryLog":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def rows(self, count: int = 10) -> list[tuple[str, str, str, str]]:
        """For each part of the run: its end, the median and highest MB, and the descriptors."""
        return [
            (
                f"{part[-1][0]:.0f}",
                f"{statistics.median(reading[1] for reading in part):.0f}",
                f"{max(reading[1] for reading in part):.0f}",
                f"{statistics.median(reading[2] for reading in part):.0f}",
            )
            for part in self._parts(count)
        ]

    def problems(self) -> list[str]:
        if not all(worker.is_running() for worker in self._workers):
            return ["A worker ended during the soak."]
        # The first quarter is the warm-up.
        _, early, _, late = (statistics.median(r[1] for r in part) for part in self._parts(4))
        if late - early > _FLAT_MB * len(self._workers):
            return [f"The workers' memory rose from {early:.0f} to {late:.0f} MB."]
        return []

    def _parts(self, count: int) -> list[list[tuple[float, float, int]]]:
        size = len(self.readings)
        parts = (self.readings[n * size // count : (n + 1) * size // count] for n in range(count))
        return [part for part in parts if part]

    def _read(self) -> None:
        start = time.monotonic()
        with contextlib.suppress(psutil.NoSuchProcess):
            while not self._stop.wait(0.25):
                memory = sum(worker.memory_info().rss for worker in self._workers) / MB
                descriptors = sum(worker.num_fds() for worker in self._workers)
                self.readings.append((time.monotonic() - start, memory, descriptors))
