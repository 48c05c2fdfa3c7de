"""Counts a replica's handle calls, and measures how busy it is, to explain a slow service.

Each figure of `ReplicaStats` is a five-second mean:

load      requests in the replica, from every caller
cpu       the process's CPU time per second
blocked   the share of time in which the user's loop could not take up new work
starved   the share of time in which that loop's thread was ready, and had no CPU
node_cpu  the share in use of the machine's CPUs, or of the container's limit
"""

import itertools
import os
import threading
import time
from collections import defaultdict, deque
from pathlib import Path

from ..ray_compat.replica.adapter import ReplicaAdapter

WINDOW_SECONDS = 5  # with one sample a second
_PROBE_INTERVAL = 0.1
_LATE_SECONDS = 0.008
_CGROUP = Path("/sys/fs/cgroup")

DeploymentKey = tuple[str, str]


class CalleeTally:
    """How many calls to one deployment went on the link, and how many did not."""

    __slots__ = ("carried", "not_carried", "unreachable")

    def __init__(self) -> None:
        self.carried = 0
        self.not_carried: dict[str, int] = {}  # by reason
        self.unreachable = ""  # the address of a replica that cannot be reached now


# Written from any thread. Each update is one addition, which the interpreter does not interrupt.
by_callee: defaultdict[DeploymentKey, CalleeTally] = defaultdict(CalleeTally)


def count_carried(callee: DeploymentKey) -> None:
    by_callee[callee].carried += 1


def count_not_carried(callee: DeploymentKey, reason: str) -> None:
    """Count a call through Serve's router. `reason` is a metric's label, so it has few values."""
    reasons = by_callee[callee].not_carried
    reasons[reason] = reasons.get(reason, 0) + 1


class ReplicaStats:
    def __init__(self, adapter: ReplicaAdapter) -> None:
        self._adapter = adapter
        self._decorators = adapter.follow_decorators() if adapter.follow_decorators else None
        self._thread: int | None = None  # the user loop's
        self._load_seconds = self._blocked_seconds = 0.0
        self._probed_at = time.monotonic()
        self._waited = 0.0  # the thread's total wait for a CPU, when the probe was sent
        self._probing = self._was_late = False
        self._readings = deque([self._read()], maxlen=WINDOW_SECONDS + 1)
        self._timer = adapter.system_loop.call_later(_PROBE_INTERVAL, self._probe)
        adapter.user_loop.call_soon_threadsafe(self._find_thread)

    def sample(self) -> dict[str, float]:
        """Called each second, on the system loop."""
        self._readings.append(self._read())
        first, last = self._readings[0], self._readings[-1]
        change = {name: last[name] - first.get(name, last[name]) for name in last}
        seconds = max(change["time"], WINDOW_SECONDS)
        stats = {name: change.get(name, 0) / seconds for name in ("load", "cpu", "blocked")}
        stats["starved"] = (change.get("waited", 0) + change.get("throttled", 0)) / seconds
        stats["node_cpu"] = max(
            change.get("node_busy", 0) / (change.get("node_total") or 1),
            change.get("limit_used", 0) / seconds,
        )
        stats = {name: v if name in ("load", "cpu") else min(v, 1.0) for name, v in stats.items()}
        return stats | self._decorators.read() if self._decorators else stats

    def close(self) -> None:
        self._timer.cancel()
        if self._decorators:
            self._decorators.close()

    def _find_thread(self) -> None:
        self._thread = threading.get_native_id()

    def _probe(self) -> None:
        """Sample the load, and time a callback's way to the user's loop, which may be this one."""
        adapter, now = self._adapter, time.monotonic()
        self._timer = adapter.system_loop.call_later(_PROBE_INTERVAL, self._probe)
        elapsed, self._probed_at = now - self._probed_at, now
        load = adapter.slots.load
        self._load_seconds += load * elapsed
        if self._probing or self._was_late:
            self._blocked_seconds += elapsed
        self._was_late = False
        if load and not self._probing:
            self._probing = True
            # On a shared loop, a handler that blocks delays this timer and not the callback.
            held = elapsed - _PROBE_INTERVAL if adapter.user_loop is adapter.system_loop else 0.0
            self._waited = self._cpu_wait() or 0.0
            adapter.user_loop.call_soon_threadsafe(self._on_probe_arrived, now - held)

    def _on_probe_arrived(self, sent_at: float) -> None:
        # Time spent waiting for a CPU does not count as blocking by the handler.
        waited = (self._cpu_wait() or 0.0) - self._waited
        self._was_late = time.monotonic() - sent_at - waited > _LATE_SECONDS
        self._probing = False

    def _cpu_wait(self) -> float | None:
        try:
            with open(f"/proc/self/task/{self._thread}/schedstat", "rb", buffering=0) as file:
                return int(file.read().split()[1]) / 1e9
        except OSError:
            return None

    def _read(self) -> dict[str, float]:
        """Running totals. Those that this system does not offer are left out."""
        totals = {
            "time": time.monotonic(),
            "cpu": time.process_time(),
            "load": self._load_seconds,
            "blocked": self._blocked_seconds,
        }
        if (waited := self._cpu_wait()) is not None:
            totals["waited"] = waited
        return totals | _node_totals() | container_totals(_CGROUP)


def _node_totals() -> dict[str, float]:
    """Clock ticks, of the CPUs that this process may use."""
    try:
        with open("/proc/stat") as file:
            lines = list(itertools.takewhile(lambda line: line.startswith("cpu"), file))
    except OSError:
        return {}
    ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = [list(map(int, words[1:9])) for words in map(str.split, lines) if words[0] in ours]
    total, idle = sum(map(sum, rows)), sum(row[3] + row[4] for row in rows)
    return {"node_total": total, "node_busy": total - idle}


def container_totals(cgroup: Path) -> dict[str, float]:
    """Under a cgroup v2 CPU limit: seconds' worth of the limit used, and seconds held back."""
    try:
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
        stat = dict(line.split() for line in (cgroup / "cpu.stat").read_text().splitlines())
        return {
            "limit_used": int(stat["usage_usec"]) / 1e6 * period / quota,
            "throttled": int(stat["nr_throttled"]) * period / 1e6,
        }
    except (OSError, ValueError, KeyError):
        return {}  # No limit, which cpu.max spells "max".
