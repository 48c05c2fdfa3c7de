"""What one worker knows about one replica."""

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
        "ejected",
        "failures",
        "host",
        "id",
        "inflight",
        "limit",
        "listed",
        "models",
        "node",
        "others",
        "port",
        "stopping",
        "zone",
    )

    def __init__(self, replica_id: str, endpoint: Endpoint) -> None:
        self.id = replica_id
        self.inflight = 0  # slots that this worker holds
        self.others = 0  # slots that everyone else held, when the replica last said
        self.limit = 0  # `inflight < limit` means that a request may be sent now
        self.failures = 0
        self.listed = True
        self.contended = False  # it refused us, and will grant a slot in turn
        self.stopping = False
        self.ejected = False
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
        return self.listed and not self.stopping and not self.ejected

    @property
    def load(self) -> int:
        return self.inflight + self.others
