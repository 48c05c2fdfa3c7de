"""One deployment's replicas and its queue.

A waiter that is submitted ends in exactly one way: it is `assigned`, `dismissed` or withdrawn.
Each assignment holds one slot, until `release`.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, Protocol

from gateway.routing.balancers.multiplex import Multiplexer
from gateway.routing.context import RoutingContext
from gateway.routing.picker import Hints, Picker
from gateway.routing.queue import WaitQueue
from gateway.routing.queue_timeout import AdaptiveQueueTimeout
from gateway.routing.replica import Replica

_FIRST_EJECTION = 0.5
_LONGEST_EJECTION = 8.0
_LAST_REPLICA_PAUSE = 0.1


class RejectReason(Enum):
    QUEUE_FULL = auto()
    WAITED_TOO_LONG = auto()
    UNAVAILABLE = auto()


class Waiter(Protocol):
    arrival: int
    priority: int
    submitted_at: float

    @property
    def request(self) -> Hints: ...

    def assigned(self, replica: Replica, granted: bool) -> None: ...

    def dismissed(self, why: RejectReason) -> None: ...


class Pool:
    def __init__(
        self, app: str, name: str, site: RoutingContext, waiting_pools: set["Pool"]
    ) -> None:
        self.app = app
        self.name = name
        self.record: Mapping[str, Any] = {}
        self.available = True
        self.replicas: dict[str, Replica] = {}
        self.queue = WaitQueue[Waiter]()
        self.patience = AdaptiveQueueTimeout(site.clock)
        self._site = site
        self._waiting_pools = waiting_pools
        self._chosen_balance: str | None = None
        self._multiplexer = Multiplexer(site.clock)
        self._picker: Picker | None = None
        self._arrivals = 0
        self._last_cold = float("-inf")

    # Requests

    def submit(self, waiter: Waiter) -> None:
        self._arrivals = waiter.arrival = self._arrivals + 1
        waiter.submitted_at = self._site.clock()
        if self.queue.size:
            # Refusing takes time too, so it is done now and not while a freed slot waits.
            self._find_next()
        if not self.available:
            waiter.dismissed(RejectReason.UNAVAILABLE)
        elif not self.queue.size and (replica := self._pick(waiter)):
            replica.inflight += 1
            waiter.assigned(replica, False)
        elif self.queue.size < self.max_queued:
            self._enqueue(waiter)
        elif displaced := self.queue.displace_for(waiter):
            self._enqueue(waiter)
            displaced.dismissed(RejectReason.QUEUE_FULL)
        else:
            waiter.dismissed(RejectReason.QUEUE_FULL)

    def resubmit(self, waiter: Waiter) -> None:
        """Take back a waiter that a replica did not serve. It was admitted once, and stays so."""
        if self.available:
            self._enqueue(waiter)
            self._dispatch()
        else:
            waiter.dismissed(RejectReason.UNAVAILABLE)

    def withdraw(self, waiter: Waiter) -> None:
        self.queue.remove(waiter)

    def release(self, replica: Replica) -> None:
        replica.inflight -= 1
        if self.queue.size:
            self._dispatch()

    def expire(self) -> None:
        """Dismiss those that waited too long. Time spent waiting for a first replica is free."""
        now = self._site.clock()
        if self._is_cold():
            self._last_cold = now
        cutoff = now - self._site.queue_timeout
        if self._last_cold < cutoff:
            for waiter in [w for w in self.queue if w.submitted_at < cutoff]:
                if self.queue.remove(waiter):
                    waiter.dismissed(RejectReason.WAITED_TOO_LONG)

    @property
    def max_queued(self) -> int:
        own: int = self.record.get("max_queued", -1)
        return self._site.max_queued if own < 0 else own

    # What replicas say

    def refused(self, replica: Replica) -> None:
        replica.contended = True
        replica.refresh()

    def granted(self, replica: Replica, more_room: bool) -> bool:
        """Use a slot that the replica holds for us. False means that it must be returned."""
        used = replica.usable and self._find_next()
        if used:
            replica.inflight += 1
            self.patience.started()
            self.queue.pop().assigned(replica, True)
        if more_room or not used or not self.queue.size:
            replica.contended = False
            self._changed(replica)
        return used

    def stopping(self, replica: Replica) -> None:
        replica.stopping = True
        replica.refresh()

    def eject(self, replica: Replica) -> float:
        """Take a replica that cannot be reached out of rotation. Returns when to try it again."""
        replica.ejected, replica.contended = True, False
        replica.failures += 1
        replica.refresh()
        if not any(other.usable for other in self.replicas.values()):
            return _LAST_REPLICA_PAUSE
        return float(min(_FIRST_EJECTION * 2 ** min(replica.failures - 1, 16), _LONGEST_EJECTION))

    def restore(self, replica: Replica) -> None:
        replica.ejected = False
        self._changed(replica)

    # What the table says

    def update(self, record: Mapping[str, Any] | None) -> None:
        self.record = record or {}
        self.available = record is not None and record.get("available", True)
        self._picker = None
        while not self.available and self.queue.size:
            self.queue.pop().dismissed(RejectReason.UNAVAILABLE)

    def set_balance(self, balance: str | None) -> None:
        self._chosen_balance = balance
        self._picker = None

    def put_replica(self, replica_id: str, record: Mapping[str, Any]) -> None:
        replica = self.replicas.get(replica_id)
        if replica is None:
            replica = self.replicas[replica_id] = Replica(replica_id, record)
            self._picker = None
        else:
            replica.update(record)
        self._changed(replica)

    def drop_replica(self, replica_id: str) -> None:
        replica = self.replicas.pop(replica_id)
        replica.listed = False
        replica.refresh()
        self._picker = None

    def _pick(self, waiter: Waiter) -> Replica | None:
        if self._picker is None:
            balance = self._chosen_balance or self.record.get("balance", "least-load")
            replicas = list(self.replicas.values())
            self._picker = Picker(replicas, balance, self._site, self._multiplexer)
        return self._picker.pick(waiter.request)

    def _enqueue(self, waiter: Waiter) -> None:
        self.queue.add(waiter)
        self._waiting_pools.add(self)
        if self.queue.size == 1 and self._is_cold():
            self._last_cold = self._site.clock()
            self._site.on_cold_start()

    def _dispatch(self) -> None:
        while self._find_next() and (replica := self._pick(self.queue.peek())):
            replica.inflight += 1
            self.patience.started()
            self.queue.pop().assigned(replica, False)

    def _find_next(self) -> bool:
        """Dismiss those who would leave before their answer. Returns whether any waiter is left."""
        while self.queue.size and self.patience.is_spent((first := self.queue.peek()).submitted_at):
            self.queue.remove(first)
            first.dismissed(RejectReason.WAITED_TOO_LONG)
        return bool(self.queue.size)

    def _changed(self, replica: Replica) -> None:
        replica.refresh()
        self._dispatch()

    def _is_cold(self) -> bool:
        return all(replica.stopping for replica in self.replicas.values())
