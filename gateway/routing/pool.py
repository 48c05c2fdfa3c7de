"""One deployment's replicas and its queue.

A waiter that is submitted ends in exactly one way: it is assigned, rejected or withdrawn.
Each assignment holds one slot, until `release`. A request goes straight to a replica with room,
or else into the queue. Whatever may make room calls `_dispatch`, which serves the queue in order.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from .balancers import Hints, Multiplexer, Picker
from .outliers import OutlierDetector
from .queue import AdaptiveQueueTimeout, WaitQueue
from .replica import Endpoint, Replica, RoutingContext, tag_of
from .ring import RingLayout, ServeRing

_FIRST_REDIAL = 0.5
_LONGEST_REDIAL = 8.0
_LAST_REPLICA_PAUSE = 0.1
# Standby ignores priorities, so it stays off for this long after two different ones were seen.
_MIXED_PRIORITY_SECONDS = 60.0


class RejectReason(Enum):
    QUEUE_FULL = auto()
    WAITED_TOO_LONG = auto()
    UNAVAILABLE = auto()
    HOME_GONE = auto()  # the only replica that may serve the request has stopped


class PoolConfig(NamedTuple):
    """What the table says about a deployment."""

    available: bool = True
    max_queued: int = -1  # negative leaves it to the context
    balance: str = "least-load"
    reject_status: int | None = None  # how it wants a full queue answered
    retry_after: float | None = None
    ring: RingLayout | None = None


class Waiter(Protocol):
    arrival: int
    priority: int
    submitted_at: float

    @property
    def caller_name(self) -> str:
        """Empty for all requests without a credential, which count as one caller's."""

    @property
    def request(self) -> Hints: ...

    def on_assigned(self, replica: Replica, granted: bool) -> None: ...

    def on_rejected(self, why: RejectReason) -> None: ...


# With a thousand pools, a pick mostly waits for memory. So each object that it reads has slots.
@dataclass(slots=True, eq=False, repr=False)
class Pool:
    app: str
    name: str
    _context: RoutingContext
    _waiting_pools: set["Pool"]
    cluster: str = ""

    config: PoolConfig = field(default_factory=PoolConfig)
    replicas: dict[str, Replica] = field(default_factory=dict)
    by_tag: dict[bytes, Replica] = field(default_factory=dict)
    queue: WaitQueue = field(default_factory=WaitQueue)
    outliers: OutlierDetector = field(default_factory=OutlierDetector)
    adaptive_timeout: AdaptiveQueueTimeout = field(init=False)
    _multiplexer: Multiplexer = field(init=False)
    _chosen_balance: str | None = None
    _max_per_replica: int = 0
    _picker: Picker | None = None
    _ring: ServeRing | None = None  # Ray's, unless the user has chosen a balance
    # Once some requests wait for particular replicas, others may pass them in the queue.
    _has_homes: bool = False
    _arrivals: int = 0
    _last_cold: float = float("-inf")
    _mixed_until: float = float("-inf")
    _priority: int | None = None  # of the last request
    _with_standby: dict[Replica, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.adaptive_timeout = AdaptiveQueueTimeout(self._context.clock)
        self._multiplexer = Multiplexer(self._context.clock)

    # Requests

    def submit(self, waiter: Waiter) -> None:
        self._arrivals = waiter.arrival = self._arrivals + 1
        waiter.submitted_at = self._context.clock()
        if waiter.priority != self._priority:
            self._change_priority(waiter)
        if self.queue.size:
            # Reject overdue waiters now, so that a slot that is freed later need not wait for it.
            self._find_next()
        if not self.config.available:
            waiter.on_rejected(RejectReason.UNAVAILABLE)
        elif waiter.request.home and self._lost_home(waiter):
            waiter.on_rejected(RejectReason.HOME_GONE)
        elif (not self.queue.size or self._has_homes) and (replica := self._pick(waiter)):
            replica.inflight += 1
            waiter.on_assigned(replica, False)
        elif self.queue.size < self.max_queued:
            self._enqueue(waiter)
        elif displaced := self.queue.displace_for(waiter):
            self._enqueue(waiter)
            displaced.on_rejected(RejectReason.QUEUE_FULL)
        else:
            waiter.on_rejected(RejectReason.QUEUE_FULL)

    def resubmit(self, waiter: Waiter) -> None:
        """Take back a waiter that a replica did not serve. It was admitted once, and stays so."""
        if not self.config.available:
            waiter.on_rejected(RejectReason.UNAVAILABLE)
        elif waiter.request.home and self._lost_home(waiter):
            waiter.on_rejected(RejectReason.HOME_GONE)
        else:
            self._enqueue(waiter)
            self._dispatch()

    def withdraw(self, waiter: Waiter) -> None:
        self.queue.remove(waiter)

    def release(self, replica: Replica) -> None:
        replica.inflight -= 1
        if self.queue.size:
            self._dispatch()

    def expire(self) -> None:
        """Reject those that waited too long. The wait for a first replica does not count."""
        now = self._context.clock()
        if self.is_cold():
            self._last_cold = now
        cutoff = now - self._context.queue_timeout
        if self._last_cold < cutoff:
            overdue = [waiter for waiter in self.queue if waiter.submitted_at < cutoff]
            self._reject(overdue, RejectReason.WAITED_TOO_LONG)

    @property
    def max_queued(self) -> int:
        own = self.config.max_queued
        return self._context.max_queued if own < 0 else own

    @property
    def balance(self) -> str:
        return self._chosen_balance or self.config.balance

    @property
    def allows_standby(self) -> bool:
        """Whether requests may wait in a replica, which bypasses the queue's order and its limit.

        On Ray's ring they may not, because they would miss another replica that gets room first.
        """
        is_plain = self.config.max_queued < 0 and self._ring is None and not self._max_per_replica
        return is_plain and self._context.clock() > self._mixed_until

    # What replicas say

    def set_standby(self, replica: Replica, places: int) -> None:
        replica.standby = places
        if places:
            self._with_standby[replica] = None
            self._dispatch()
        else:
            self._with_standby.pop(replica, None)

    def refused(self, replica: Replica) -> None:
        replica.contended = True
        replica.refresh()

    def granted(self, replica: Replica, more_room: bool) -> bool:
        """Use a slot that the replica holds for us. False means that it must be returned."""
        waiter = self._take_for(replica) if replica.usable and self._find_next() else None
        if waiter is not None:
            self._start(waiter, replica, granted=True)
        if more_room or waiter is None or not self.queue.size:
            replica.contended = False
            self._changed(replica)
        return waiter is not None

    def stopping(self, replica: Replica) -> None:
        replica.stopping = True
        replica.refresh()
        self._reject_homeless(replica)

    def unreachable(self, replica: Replica) -> float:
        """Take a replica that cannot be reached out of rotation. Returns when to try it again."""
        replica.unreachable, replica.contended = True, False
        replica.dial_failures += 1
        replica.refresh()
        if not self.has_usable_replica():
            return _LAST_REPLICA_PAUSE
        return float(min(_FIRST_REDIAL * 2 ** min(replica.dial_failures - 1, 16), _LONGEST_REDIAL))

    def reachable(self, replica: Replica) -> None:
        replica.unreachable = False
        self._changed(replica)

    def has_usable_replica(self) -> bool:
        return any(replica.usable for replica in self.replicas.values())

    def is_cold(self) -> bool:
        """Whether a request would have to wait for a replica to start."""
        return all(replica.stopping for replica in self.replicas.values())

    def review_outliers(self) -> None:
        # A session on Ray's ring stays with its replica, whatever that replica answers.
        replicas, now = self.replicas.values(), self._context.clock()
        changed = self.outliers.review(replicas, now, eject_failing=self._ring is None)
        for replica in changed:
            replica.refresh()
            self._context.on_outlier(self.app, self.name, replica)
        self._dispatch()

    # What the table says

    def configure(self, config: PoolConfig) -> None:
        self.config = config
        while not self.config.available and self.queue.size:
            self.queue.pop().on_rejected(RejectReason.UNAVAILABLE)
        self._reset_balancer()

    def set_balance(self, balance: str | None) -> None:
        self._chosen_balance = balance
        self._reset_balancer()

    def set_max_per_replica(self, most: int | None) -> None:
        self._max_per_replica = most or 0
        for replica in self.replicas.values():
            replica.max_open = self._max_per_replica
            replica.refresh()
        self._dispatch()

    def put_replica(self, replica_id: str, endpoint: Endpoint) -> None:
        replica = self.replicas.get(replica_id)
        if replica is None:
            replica = self.replicas[replica_id] = Replica(replica_id, endpoint)
            replica.max_open = self._max_per_replica
            self.by_tag[tag_of(replica_id)] = replica
            self._picker = None
        else:
            if (replica.node, replica.zone) != (endpoint.node, endpoint.zone):
                self._picker = None  # The zone of a new node may be learnt after its replicas.
            replica.update(endpoint)
        self._changed(replica)

    def drop_replica(self, replica_id: str) -> None:
        replica = self.replicas.pop(replica_id)
        del self.by_tag[tag_of(replica_id)]
        replica.listed = False
        replica.refresh()
        self._picker = None
        self._reject_homeless(replica)

    def _lost_home(self, waiter: Waiter) -> bool:
        self._has_homes = True
        replica = self.replicas.get(waiter.request.home)
        return replica is None or replica.stopping

    def _reject_homeless(self, gone: Replica) -> None:
        self._reject([w for w in self.queue if w.request.home == gone.id], RejectReason.HOME_GONE)

    def _reject(self, waiters: list[Waiter], why: RejectReason) -> None:
        for waiter in waiters:
            if self.queue.remove(waiter):  # One rejection may have withdrawn other waiters.
                waiter.on_rejected(why)

    def _reset_balancer(self) -> None:
        self._picker = None
        layout = None if self._chosen_balance else self.config.ring
        if layout != (self._ring and self._ring.layout):
            self._ring = None if layout is None else ServeRing(layout)
            self._has_homes |= layout is not None
            self._dispatch()

    def _pick(self, waiter: Waiter) -> Replica | None:
        if waiter.request.home:
            # Even an outlier is used, because no other replica has what the request needs.
            home = self.replicas.get(waiter.request.home)
            return home if home and home.has_room else None
        if self._ring and waiter.request.session_id:
            homes = map(self.replicas.get, self._ring.homes(waiter.request.session_id))
            return next((r for r in homes if r and r.inflight < r.limit), None)
        if self._picker is None:
            replicas = list(self.replicas.values())
            self._picker = Picker(replicas, self.balance, self._context, self._multiplexer)
        replica = self._picker.pick(waiter.request)
        if replica is None and self._with_standby:
            return self._pick_standby(waiter.request)
        return replica

    def _pick_standby(self, hints: Hints) -> Replica | None:
        if hints.model_id or hints.session_id or hints.affinity or not self.allows_standby:
            return None
        best = None
        for replica in self._with_standby:
            has_place = replica.limit and replica.inflight < replica.limit + replica.standby
            if has_place and (best is None or replica.inflight < best.inflight):
                best = replica
        return best

    def _change_priority(self, waiter: Waiter) -> None:
        if self._priority is not None:
            self._mixed_until = waiter.submitted_at + _MIXED_PRIORITY_SECONDS
        self._priority = waiter.priority

    def _enqueue(self, waiter: Waiter) -> None:
        self.queue.add(waiter)
        self._waiting_pools.add(self)
        if self.queue.size == 1 and self.is_cold():
            self._last_cold = self._context.clock()
            self._context.on_cold_start()

    def _dispatch(self) -> None:
        while self._find_next() and (replica := self._pick(self.queue.peek())):
            self._start(self.queue.pop(), replica, granted=False)
        if self._has_homes and self.queue.size > 1 and self._has_room():
            self._pass_stuck_sessions()

    def _pass_stuck_sessions(self) -> None:
        """The first waiter's own replicas are full, but a later one's may have room."""
        stuck: set[tuple[str, str]] = set()
        for waiter in list(self.queue):
            session = (waiter.request.home, waiter.request.session_id)
            if session in stuck:
                continue
            if (replica := self._pick(waiter)) is None:
                stuck.add(session)
            elif self.queue.take(waiter):
                self._start(waiter, replica, granted=False)
                if not self._has_room():
                    return

    def _take_for(self, replica: Replica) -> Waiter | None:
        """Remove the next waiter that may use this replica."""
        if self._may_use(self.queue.peek().request, replica):
            return self.queue.pop()
        for waiter in self.queue:
            if self._may_use(waiter.request, replica):
                self.queue.take(waiter)
                return waiter
        return None

    def _may_use(self, hints: Hints, replica: Replica) -> bool:
        if hints.home:
            return hints.home == replica.id
        return self._ring is None or self._ring.admits(hints.session_id, replica.id)

    def _start(self, waiter: Waiter, replica: Replica, granted: bool) -> None:
        replica.inflight += 1
        self.adaptive_timeout.started()
        waiter.on_assigned(replica, granted)

    def _has_room(self) -> bool:
        return any(replica.has_room for replica in self.replicas.values())

    def _find_next(self) -> bool:
        """Reject the waiters that are past the adaptive timeout. Returns whether any is left."""
        while self.queue.size:
            first = self.queue.peek()
            if not self.adaptive_timeout.is_overdue(first.submitted_at):
                return True
            self.queue.remove(first)
            first.on_rejected(RejectReason.WAITED_TOO_LONG)
        return False

    def _changed(self, replica: Replica) -> None:
        replica.refresh()
        self._dispatch()
