"""Runs two measurements in short turns, so that a change in the machine's speed touches both."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import psutil

_CLIENTS = ("wrk", "h2load")
_TURN_SECONDS = 0.05

T = TypeVar("T")


def interleave(first: Callable[[], T], second: Callable[[], T], swapped: bool) -> tuple[T, T]:
    """Each must run one client, which gets half of the time. `swapped` starts the second first."""
    jobs = (first, second)
    with ThreadPoolExecutor(2) as threads:
        runs = {side: threads.submit(jobs[side]) for side in ((1, 0) if swapped else (0, 1))}
        _alternate_clients(list(runs.values()))
    return runs[0].result(), runs[1].result()


def _alternate_clients(runs: Sequence[Future[T]]) -> None:
    """Lets one client run at a time, until one ends. By themselves, they count in whole seconds."""
    found: list[psutil.Process] = []
    while len(found) < 2:
        if any(run.done() for run in runs):
            return
        time.sleep(0.005)
        with suppress(psutil.NoSuchProcess):
            found = [child for child in psutil.Process().children() if child.name() in _CLIENTS]
    active, resting = found
    with suppress(psutil.NoSuchProcess):
        while not any(run.done() for run in runs):
            resting.suspend()
            try:
                time.sleep(_TURN_SECONDS)
            finally:
                resting.resume()
            active, resting = resting, active
