"""What one worker knows about one replica."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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


class Replica:
    __slots__ = (
        "capacity",
        "contended",
        "dial_failures",
        "ejected",
        "ejected_until",
        "ejections",
        "failure_rate",
        "host",
        "id",
        "inflight",
        "limit",
        "listed",
        "models",
        "node",
        "others",
        "port",
        "ring_points",
        "silent",
        "standby",
        "stopping",
        "successes",
        "unreachable",
        "zone",
    )

    def __init__(self, replica_id: str, endpoint: Endpoint) -> None:
        self.id = replica_id
        self.inflight = 0  # slots that this worker holds
        self.others = 0  # slots that everyone else held, when the replica last said
        self.limit = 0  # `inflight < limit` means that a request may be sent now
        self.standby = 0  # how many more may wait in the replica, when all replicas are full
        self.dial_failures = 0
        self.listed = True
        self.contended = False  # it refused us, and will grant a slot in turn
        self.stopping = False
        self.unreachable = False
        self.silent = False  # its link is open, and nothing has come on it for seconds
        self.successes = 0
        self.failure_rate = 0.0  # a moving average
        self.ejected: str | None = None  # why it is out of the rotation as an outlier
        self.ejected_until = 0.0
        self.ejections = 0  # since it was last healthy
        self.ring_points: Sequence[int] = ()  # see `balancers.ring`
        self.update(endpoint)

    def update(self, endpoint: Endpoint) -> None:
        self.host, self.port, self.capacity = endpoint.host, endpoint.port, endpoint.capacity
        self.node, self.zone = endpoint.node, endpoint.zone
        self.models = frozenset(endpoint.models)
        self.refresh()

    def refresh(self) -> None:
        self.limit = self.capacity if self.usable and not self.contended else 0

    @property
    def usable(self) -> bool:
        return self.listed and not (self.stopping or self.unreachable or self.ejected)

    @property
    def load(self) -> int:
        return self.inflight + self.others


# What all of a process's pools share: where it is, its queue limits, its clock and randomness.


class Locality(NamedTuple):
    node: str | None = None
    zone: str | None = None


@dataclass
class RoutingContext:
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
