"""How busy the replica is, for explaining a slow service."""

import time

from .host import Host


class Vitals:
    def __init__(self, host: Host) -> None:
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def sample(self) -> dict[str, float]:
        """Figures for the time since the last sample. Called each second, on the system loop."""
        wall, cpu = time.monotonic(), time.process_time()
        share = (cpu - self._cpu) / (wall - self._wall)
        self._wall, self._cpu = wall, cpu
        return {"cpu": share}

    def close(self) -> None:
        """The agent is removing itself."""
