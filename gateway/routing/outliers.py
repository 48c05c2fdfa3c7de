"""Outlier ejection: a replica that fails or is silent, unlike its peers, leaves the rotation.

Each worker judges by its own requests. If most replicas are failing or silent, none is ejected,
because the cause is probably not in one replica. At least half of the replicas always stay.
"""

from collections.abc import Collection
from statistics import median_low

from .replica import Replica

FAILING, SILENT = "failing", "silent"

# Each result's weight in the moving average. Fourteen failures in a row reach the limit.
_WEIGHT = 0.05
_FAILURE_LIMIT = 0.5
_HEALTHY = 0.005  # below this, earlier ejections are forgotten
# Peers with no recent traffic look healthy, so they must first answer this many requests well.
_PEER_SUCCESSES = 3
_FIRST_EJECTION, _LONGEST_EJECTION = 10.0, 300.0


class OutlierDetector:
    def __init__(self) -> None:
        self._successes = 0
        # For each replica over the limit: its peers' successes when that was first seen.
        self._suspects: dict[Replica, int] = {}

    def record(self, replica: Replica, failed: bool) -> None:
        if failed:
            replica.failure_rate += _WEIGHT * (1 - replica.failure_rate)
            return
        self._successes += 1
        replica.successes += 1
        if replica.failure_rate:
            replica.failure_rate *= 1 - _WEIGHT
            if replica.failure_rate < _HEALTHY:
                replica.failure_rate, replica.ejections = 0.0, 0

    def review(
        self, replicas: Collection[Replica], now: float, eject_failing: bool = True
    ) -> list[Replica]:
        """Eject and restore. Returns the replicas that changed."""
        changed = [r for r in replicas if r.ejected and _may_return(r, now)]
        for replica in changed:
            _restore(replica)
        spare = sum(r.usable for r in replicas) - (len(replicas) + 1) // 2
        # If healthy replicas have gone, ejected ones return until half are usable again.
        for replica in [r for r in replicas if r.ejected][: max(0, -spare)]:
            _restore(replica)
            changed.append(replica)
        outliers = [r for r in self._outliers(replicas) if eject_failing or r.silent]
        for replica in outliers[: max(0, spare)]:
            replica.ejected = SILENT if replica.silent else FAILING
            if not replica.silent:
                seconds = _FIRST_EJECTION * 2 ** min(replica.ejections, 16)
                replica.ejected_until = now + min(seconds, _LONGEST_EJECTION)
                replica.ejections += 1
            changed.append(replica)
        return changed

    def _outliers(self, replicas: Collection[Replica]) -> list[Replica]:
        usable = [r for r in replicas if r.usable]
        peer_successes = {
            r: self._successes - r.successes for r in usable if r.failure_rate >= _FAILURE_LIMIT
        }
        self._suspects = {r: self._suspects.get(r, count) for r, count in peer_successes.items()}
        typical = median_low([r.failure_rate for r in replicas] or [0.0])
        failing = [
            replica
            for replica, before in self._suspects.items()
            if replica.failure_rate >= 3 * typical + 0.2
            and peer_successes[replica] - before >= _PEER_SUCCESSES
        ]
        silent = [r for r in usable if r.silent and r not in failing]
        is_shared = 2 * sum(r.silent for r in replicas) > len(replicas)
        return failing if is_shared else silent + failing


def needs_review(replica: Replica) -> bool:
    return bool(replica.ejected or replica.silent or replica.failure_rate >= _FAILURE_LIMIT)


def _may_return(replica: Replica, now: float) -> bool:
    # A handler that blocks the whole process is silent too. Its next frame restores it.
    return not replica.silent if replica.ejected == SILENT else now >= replica.ejected_until


def _restore(replica: Replica) -> None:
    replica.ejected = None
    # Just under the limit, so that a few more failures eject it again.
    replica.failure_rate = min(replica.failure_rate, 0.8 * _FAILURE_LIMIT)
