"""What one worker knows about one replica, and the settings that its pools share."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field
from operator import attrgetter
from typing import NamedTuple


class Endpoint(NamedTuple):
    """What the table says about a replica."""

    host: str
    port: int
    capacity: int
    node: str | None = None
    zone: str | None = None
    models: tuple[str, ...] = ()  # multiplexed


def tag_of(replica_id: str) -> bytes:
    """What a client carries to get back to a replica. It reveals nothing about the replica."""
    return hashlib.blake2b(replica_id.encode(), digest_size=8).hexdigest().encode()


@dataclass(slots=True, eq=False, repr=False)
class Replica:
    id: str
    endpoint: InitVar[Endpoint]
    host: str = ""
    port: int = 0
    slots: int = 0  # its `max_ongoing_requests`
    max_open: int = 0  # the configuration's `max_per_replica`, if it has one
    capacity: int = 0  # the lower of those two
    node: str | None = None
    zone: str | None = None
    models: frozenset[str] = frozenset()

    inflight: int = 0  # slots that this worker holds
    others: int = 0  # slots that everyone else held, at the replica's last report
    limit: int = 0  # `inflight < limit` means that a request may be sent now
    standby: int = 0  # how many more may wait in the replica, when all replicas are full
    dial_failures: int = 0
    listed: bool = True  # it is in the table
    contended: bool = False  # it refused a request, and we wait in its line for a grant
    stopping: bool = False
    unreachable: bool = False
    silent: bool = False  # its link is open, and nothing has come on it for seconds
    successes: int = 0
    failure_rate: float = 0.0  # a moving average
    ejected: str | None = None  # why it is out of the rotation as an outlier
    ejected_until: float = 0.0
    ejections: int = 0  # since it was last healthy
    ring_points: Sequence[int] = ()  # its places on a `Ring`

    def __post_init__(self, endpoint: Endpoint) -> None:
        self.update(endpoint)

    def update(self, endpoint: Endpoint) -> None:
        self.host, self.port, self.slots = endpoint.host, endpoint.port, endpoint.capacity
        self.node, self.zone = endpoint.node, endpoint.zone
        self.models = frozenset(endpoint.models)
        self.refresh()

    def refresh(self) -> None:
        self.capacity = min(self.slots, self.max_open or self.slots)
        self.limit = self.capacity if self.usable and not self.contended else 0

    @property
    def usable(self) -> bool:
        return self.listed and not (self.stopping or self.unreachable or self.ejected)

    @property
    def has_room(self) -> bool:
        """Whether a request may be sent now, if it does not matter that the replica is ejected."""
        is_closed = self.contended or self.stopping or self.unreachable
        return self.inflight < self.capacity and not is_closed

    @property
    def load(self) -> int:
        return self.inflight + self.others


class Locality(NamedTuple):
    node: str | None = None
    zone: str | None = None


@dataclass
class RoutingContext:
    """What all the pools of a process share."""

    clock: Callable[[], float]
    random: Callable[[], float]
    locality: Locality = field(default_factory=Locality)
    max_queued: int = 2048
    queue_timeout: float = math.inf
    # Called when a request starts to wait for a deployment that has no replica.
    on_cold_start: Callable[[], None] = field(default=lambda: None)
    # Called with the application and the deployment, when a replica is ejected or restored.
    on_outlier: Callable[[str, str, Replica], None] = field(default=lambda *_: None)


_load = attrgetter("load")


def least_loaded(replicas: Sequence[Replica]) -> Replica | None:
    return min((r for r in replicas if r.inflight < r.limit), key=_load, default=None)
