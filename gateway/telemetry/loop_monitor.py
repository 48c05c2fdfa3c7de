"""How busy a worker's own event loop is."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

_SPAN_SECONDS = 5.0
_PROBE_SECONDS = 0.1


class LoopMonitor:
    def __init__(self, on_lag: Callable[[float], None]) -> None:
        self._on_lag = on_lag
        self._probing = False
        self._readings = deque([_read_clocks()])

    def sample(self) -> None:
        """Called on the loop, a few times a second."""
        readings = self._readings
        readings.append(_read_clocks())
        now = readings[-1][0]
        while now - readings[1][0] > _SPAN_SECONDS:
            readings.popleft()
        if not self._probing:
            self._probing = True
            asyncio.get_running_loop().call_later(_PROBE_SECONDS, self._fired, now + _PROBE_SECONDS)

    @property
    def busy(self) -> float:
        """The share of the last seconds in which the loop ran, or waited for a CPU to run on."""
        (start, used_before), (end, used) = self._readings[0], self._readings[-1]
        return min(1.0, (used - used_before) / max(end - start, _SPAN_SECONDS))

    def _fired(self, due: float) -> None:
        self._probing = False
        self._on_lag(max(0.0, time.monotonic() - due))


def _read_clocks() -> tuple[float, float]:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            waited = int(file.read().split()[1]) / 1e9
    except OSError:
        waited = 0.0  # Only Linux says.
    return time.monotonic(), time.process_time() + waited
