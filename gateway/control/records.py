"""The table that a bridge publishes: its records, the changes to it, and a whole copy.

Field names are the wire format, and defaults are left out on the wire. A reader ignores fields that
it does not know, so a new field needs a default.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from gateway.base import addresses
from gateway.routing.ring import RingLayout

logger = logging.getLogger(__name__)

DeploymentKey = tuple[str, str]  # the application's name and the deployment's


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class ServeProxy(Record, frozen=True):
    """Where Serve's own proxies listen."""

    nodes: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    http_port: int = 0
    grpc_port: int = 0
    moved: dict[str, tuple[int, int]] = {}  # by node: the HTTP and gRPC ports, if not those above
    # Everywhere that Serve takes requests: each a host, and a port or a range of ports.
    open_ports: tuple[tuple[str, str], ...] = ()

    def reachable_hosts(self, bridge_is_local: bool) -> tuple[str, ...]:
        if not addresses.is_loopback(self.host):
            return self.nodes
        # If the cluster is on another machine, its loopback address would lead to ourselves.
        return (self.host,) if self.nodes and bridge_is_local else ()


class GrpcMethod(Record, frozen=True):
    client_streams: bool
    server_streams: bool
    request_class: tuple[str, str]  # its module and its name there


class GrpcServices(Record, frozen=True):
    methods: dict[str, GrpcMethod] = {}  # by path
    files: tuple[bytes, ...] = ()  # descriptors, each after those that it imports
    error: str | None = None  # why the servicers could not be loaded


class ClusterOptions(Record, frozen=True):
    cluster: str = ""  # Ray's session name
    ray: str = ""  # its version
    node: str | None = None  # the bridge's
    zone: str | None = None  # the bridge's
    encrypt: bool = False
    root_path: str = ""
    http_timeout: float | None = None
    grpc_timeout: float | None = None
    keep_alive: float = 90
    session_header: str = "x-session-id"
    forwarded_allow_ips: str | None = None
    tls_files: tuple[str, str] | None = None  # Serve's certificate and key
    has_middleware: bool = False
    reflection: bool = True
    prefer_node: bool = True  # whether replicas on the same node come first
    prefer_zone: bool = True
    # For Ray's ingress routers: the seconds that one may take, whether an ingress request router
    # is shown the body, and how many bytes of a body any router is shown.
    router_timeout: float = 5
    router_body: bool = False
    router_max_body: int = 8 * 1024 * 1024
    proxy: ServeProxy = ServeProxy()
    grpc: GrpcServices = GrpcServices()
    draining: bool = False  # Ray is draining the bridge's node
    losses: tuple[str, ...] = ()  # a sentence for each feature that this Ray rules out
    finds_models: bool = True  # if not, any application may have models that are not in the table


class Backpressure(NamedTuple):
    """How a deployment wants a full queue answered."""

    status: int | None = None
    retry_after: float | None = None


class DeploymentRecord(Record, frozen=True):
    available: bool = True
    scales_to_zero: bool = False
    max_queued: int = -1  # negative if the deployment sets none
    refusal: Backpressure = Backpressure()
    balance: str = "least-load"
    fallback: str | None = None  # why the link cannot serve it
    paused: bool = False  # `target_capacity` is 0, so no request wakes it
    ring: RingLayout | None = None  # if Ray's `ConsistentHashRouter` is its router
    # How `balance` differs from its Ray router. If it does, requests take the fallback, unless the
    # configuration sets a balance.
    router_difference: str | None = None


class ReplicaRecord(Record, frozen=True):
    deployment: DeploymentKey
    host: str  # of its agent
    port: int
    capacity: int
    node: str | None = None
    zone: str | None = None
    models: tuple[str, ...] = ()  # multiplexed


class DiscoveredModel(Record, frozen=True):
    id: str
    server: str  # the deployment
    has_adapters: bool
    card: dict[str, Any] | None = None  # its entry in /v1/models


class LlmApp(Record, frozen=True):
    """What the bridge found in a `ray.serve.llm` application."""

    models: tuple[DiscoveredModel, ...]
    customised: bool  # its ingress is not Ray's own
    reason: str | None = None  # why it counts as customised, if it is not for its ingress
    timeout: float | None = None  # for a model's first item, if its ingress's environment sets one


class RoutePattern(NamedTuple):
    methods: tuple[str, ...] | None
    path: str


class AppRecord(Record, frozen=True):
    route: str
    ingress: str  # the deployment
    patterns: tuple[RoutePattern, ...] = ()
    fallback: str | None = None  # why the link cannot serve it
    llm: LlmApp | None = None
    router_difference: str | None = None  # that of its ingress
    # The deployment that names each request's replica. In a router application it is the ingress.
    ingress_router: str | None = None
    grpc_methods: tuple[str, ...] | None = None  # their paths; None until a replica has run

    @property
    def is_router(self) -> bool:
        """Whether it is a router application, whose requests go to the replicas of others."""
        return self.ingress_router == self.ingress


# The records from here on are observations: the status shows them, and no request depends on them.

RUNNING, STARTING, UPDATING = "running", "starting", "updating"
WAITING, UNHEALTHY, FAILED = "waiting_for_resources", "unhealthy", "failed"
SCALING_UP, SCALING_DOWN, SCALED_TO_ZERO = "scaling_up", "scaling_down", "scaled_to_zero"
DELETING = "deleting"


class DeploymentState(Record, frozen=True):
    state: str
    message: str = ""
    running: int = 0  # replicas
    target: int = 0
    callees: tuple[DeploymentKey, ...] = ()  # as far as Serve knows


class AppState(Record, frozen=True):
    state: str
    message: str = ""
    route: str | None = None
    ingress: str | None = None
    deployments: dict[str, DeploymentState] = {}


class SampledReplica(Record, frozen=True):
    id: str
    host: str
    capacity: int
    stats: dict[str, float]  # see `agent/stats.py`


class HandleCalls(Record, frozen=True):
    """From one deployment to another. A mean number of calls is also their seconds per second."""

    callee: DeploymentKey
    per_second: float = 0
    carried_per_second: float = 0  # on the link
    open: float = 0  # the mean number that the caller waits for
    queued: float = 0  # of those, the mean number that have no replica yet
    carried: int = 0  # on the link, in all
    not_carried: dict[str, int] = {}  # by reason, in all
    unreachable: str = ""  # the address of one of the callee's replicas that a caller cannot reach


class Activity(Record, frozen=True):
    """A deployment's last seconds, from all callers, scaled up from a sample of its replicas."""

    replicas: int
    sample: tuple[SampledReplica, ...]
    per_second: float = 0  # calls that ended
    errors_per_second: float = 0
    busy: float = 0  # the seconds that those calls took, per second
    calls: tuple[HandleCalls, ...] = ()


OPTIONS, DEPLOYMENT, REPLICA, APP = "options", "deployment", "replica", "app"
STATE, ACTIVITY = "state", "activity"

# In this order, a record is added before those that refer to it.
_KINDS: dict[str, tuple[Any, Any]] = {
    OPTIONS: (str, ClusterOptions),
    DEPLOYMENT: (DeploymentKey, DeploymentRecord),
    REPLICA: (str, ReplicaRecord),
    APP: (str, AppRecord),
}
# These travel in a message of their own, and never to workers.
_OBSERVED: dict[str, tuple[Any, Any]] = {
    STATE: (str, AppState),
    ACTIVITY: (DeploymentKey, Activity),
}


class Change(NamedTuple):
    kind: str
    key: Any
    record: Any  # None deletes


def parse_changes(changes: Iterable[Change]) -> Iterator[Change]:
    """Give each record its type. Unknown kinds are skipped."""
    for kind, key, record in changes:
        if types := _KINDS.get(kind) or _OBSERVED.get(kind):
            key_type, record_type = types
            try:
                typed = None if record is None else msgspec.convert(record, record_type)
                yield Change(kind, msgspec.convert(key, key_type), typed)
            except msgspec.ValidationError as error:
                logger.error("Skipped the table's %s %.200r: %s", kind, key, error)


@dataclass(slots=True)
class Snapshot:
    """A whole table, in the processes that store it and pass it on."""

    options: ClusterOptions | None = None  # None until a bridge has been heard
    deployments: dict[DeploymentKey, DeploymentRecord] = field(default_factory=dict)
    replicas: dict[str, ReplicaRecord] = field(default_factory=dict)
    apps: dict[str, AppRecord] = field(default_factory=dict)
    states: dict[str, AppState] = field(default_factory=dict)  # of every application
    activity: dict[DeploymentKey, Activity] = field(default_factory=dict)

    def apply(self, changes: Iterable[Change]) -> None:
        by_kind = self._by_kind()
        for kind, key, record in changes:
            if kind == OPTIONS:
                self.options = record
            elif record is None:
                by_kind[kind].pop(key, None)
            else:
                by_kind[kind][key] = record

    def changes_since(self, old: "Snapshot | None" = None) -> list[Change]:
        """The changes that turn `old`, or an empty table, into this one, for routing."""
        before, after = (old or Snapshot())._by_kind(), self._by_kind()
        put = [
            Change(kind, key, record)
            for kind in _KINDS
            for key, record in after[kind].items()
            if before[kind].get(key) != record
        ]
        deleted = [
            Change(kind, key, None)
            for kind in reversed(_KINDS)
            for key in before[kind].keys() - after[kind].keys()
        ]
        return put + deleted

    def observations(self) -> list[Change]:
        """What `changes_since` leaves out, as changes to an empty table."""
        by_kind = self._by_kind()
        return [Change(kind, *entry) for kind in _OBSERVED for entry in by_kind[kind].items()]

    def paused_apps(self) -> set[str]:
        """Those that have been given no capacity, on purpose."""
        paused = {key for key, record in self.deployments.items() if record.paused}
        return {name for name, app in self.apps.items() if (name, app.ingress) in paused}

    def servable_apps(self) -> set[str]:
        """Those that have a replica, have none on purpose, or go through Serve's proxy."""
        servable = {replica.deployment for replica in self.replicas.values()}
        servable.update(key for key, d in self.deployments.items() if d.scales_to_zero or d.paused)
        return {
            name
            for name, app in self.apps.items()
            if app.fallback or (name, app.ingress) in servable
        }

    def _by_kind(self) -> dict[str, dict[Any, Any]]:
        return {
            OPTIONS: {} if self.options is None else {"": self.options},
            DEPLOYMENT: self.deployments,
            REPLICA: self.replicas,
            APP: self.apps,
            STATE: self.states,
            ACTIVITY: self.activity,
        }
