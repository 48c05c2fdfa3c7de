"""Adds up the readings of a deployment's sampled replicas."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gateway.control.observations import Activity, HandleCalls, SampledReplica
from gateway.control.records import DeploymentKey
from gateway.ray_compat.descriptions import RunningReplica

Reading = Mapping[str, Any]  # see `agent/meter.py`
_CARRIED = ""  # in place of a reason
_RATES = ("per_second", "carried_per_second", "open", "queued")


class ActivitySum:
    """One deployment's. Its counts of handle calls only rise, while replicas come and go."""

    def __init__(self) -> None:
        self._counts: defaultdict[DeploymentKey, Counter[str]] = defaultdict(Counter)
        self._counted: dict[str, dict[tuple[DeploymentKey, str], int]] = {}  # by replica id

    def add(self, readings: Sequence[tuple[RunningReplica, Reading]], replicas: int) -> Activity:
        """`replicas` is how many the deployment has, of which these have answered."""
        scale = replicas / len(readings)
        served: defaultdict[str, float] = defaultdict(float)
        calls: defaultdict[DeploymentKey, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(_RATES, 0.0)
        )
        for _, reading in readings:
            for name, rate in reading["served"].items():
                served[name] += rate * scale
            for callee, rates in reading["calls"].items():
                for name in _RATES:
                    calls[callee][name] += rates.get(name, 0) * scale
        sample = tuple(
            SampledReplica(replica.id, replica.node_ip, replica.capacity, _rounded(read["stats"]))
            for replica, read in readings
        )
        return Activity(
            replicas,
            sample,
            calls=tuple(self._calls(c, calls[c]) for c in sorted({*calls, *self._counts})),
            **_rounded(served),
        )

    def count(self, readings: Mapping[str, Reading | None], replicas: int) -> None:
        """Call before `add`, with the whole sample by id. A replica that is silent has None."""
        scale = replicas / len(readings)
        self._counted = {id: self._counted[id] for id in readings if id in self._counted}
        for id, reading in readings.items():
            if reading is None:
                continue
            now = {
                (callee, reason): count
                for callee, rates in reading["calls"].items()
                for reason, count in rates.get("counts", {}).items()
            }
            # Scaled up, the past of a replica that joins a sample would look like a burst.
            before = self._counted.get(id, {} if scale == 1 else now)
            self._counted[id] = now
            for (callee, reason), count in now.items():
                self._counts[callee][reason] += round(
                    (count - before.get((callee, reason), 0)) * scale
                )

    def _calls(self, callee: DeploymentKey, rates: Mapping[str, float]) -> HandleCalls:
        counts = dict(self._counts.get(callee, {}))
        carried = counts.pop(_CARRIED, 0)
        return HandleCalls(callee, carried=carried, not_carried=counts, **_rounded(rates))


def _rounded(figures: Mapping[str, float]) -> dict[str, Any]:
    return {name: round(max(figure, 0.0), 5) for name, figure in figures.items()}
