"""What processes use."""

import contextlib
import ctypes
import os
import resource
import time
from collections import defaultdict
from collections.abc import Iterable

import psutil

from tests.support.gateways import WORKER_MODULES

_FRONTS = (*WORKER_MODULES, "ProxyActor", "haproxy")


def tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def role(process: psutil.Process) -> str:
    """A front takes the clients' requests, a handler runs user code, and the rest is control."""
    with contextlib.suppress(psutil.NoSuchProcess):
        # Only the start: a raylet's arguments name all sorts of programs.
        title = " ".join(process.cmdline()[:3]).lower()
        if "servereplica" in title or "uvicorn" in title:
            return "handler"
        if any(front.lower() in title for front in _FRONTS):
            return "front"
    return "control"


def cpu_seconds(processes: Iterable[psutil.Process]) -> dict[psutil.Process, float]:
    used = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            used[process] = times.user + times.system
    return used


def exact_cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads. psutil's figure moves in steps of 10 ms, too coarse for a short round."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


class CpuMeter:
    def __init__(self, processes: Iterable[psutil.Process]) -> None:
        self._before = cpu_seconds(processes)
        self._start = time.monotonic()

    def cores(self) -> dict[str, float]:
        """How many cores each role has kept busy since the meter was made."""
        now, elapsed = cpu_seconds(self._before), time.monotonic() - self._start
        cores: dict[str, float] = defaultdict(float)
        for process, seconds in now.items():
            cores[role(process)] += (seconds - self._before[process]) / elapsed
        return dict(cores)


def settle(processes: list[psutil.Process], timeout: float = 5) -> None:
    """Wait for the requests that a client left behind, so that they slow no other contender."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        meter = CpuMeter(processes)
        time.sleep(0.1)
        cores = meter.cores()
        if cores.get("front", 0) + cores.get("handler", 0) < 0.25:
            return


def allow_many_connections() -> None:
    """Raises the descriptor limit, for this process and those it starts."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
