"""The table's records, as a bridge publishes them.

Field names are the wire format. A reader ignores fields that it does not know, so a new field needs
a default. Defaults are left out on the wire; fields that older readers require have none.
"""

from typing import Any, NamedTuple

from msgspec import Struct

from gateway.base import addresses
from gateway.routing.balancers.ring import RingLayout

DeploymentKey = tuple[str, str]  # the application's name and the deployment's


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class ServeProxy(Record, frozen=True, omit_defaults=False):
    """Where Serve's own proxies listen."""

    nodes: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    http_port: int = 0
    grpc_port: int = 0
    moved: dict[str, tuple[int, int]] = {}  # by node: the HTTP and gRPC ports, if not those above

    def reachable_hosts(self, bridge_is_local: bool) -> tuple[str, ...]:
        if not addresses.is_loopback(self.host):
            return self.nodes
        # Another machine's loopback address would be our own, and we might reach ourselves.
        return (self.host,) if self.nodes and bridge_is_local else ()

    # Everywhere that Serve takes requests: each a host, and a port or a range of ports.
    open_ports: tuple[tuple[str, str], ...] = ()


class GrpcMethod(Record, frozen=True):
    client_streams: bool
    server_streams: bool
    request_class: tuple[str, str]  # its module and its name there


class GrpcServices(Record, frozen=True):
    methods: dict[str, GrpcMethod] = {}  # by path
    files: tuple[bytes, ...] = ()  # descriptors, each after those that it imports
    error: str | None = None  # why the servicers could not be loaded


class ClusterOptions(Record, frozen=True, omit_defaults=False):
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
    proxy: ServeProxy = ServeProxy()
    grpc: GrpcServices = GrpcServices()
    draining: bool = False  # Ray is draining the bridge's node
    losses: tuple[str, ...] = ()  # a sentence for each feature that this Ray rules out
    finds_models: bool = True  # if not, any application may have models that are not in the table


class Backpressure(NamedTuple):
    """How a deployment wants a full queue answered."""

    status: int | None = None
    retry_after: float | None = None


class DeploymentRecord(Record, frozen=True, rename={"scales_to_zero": "may_sleep"}):
    available: bool = True
    scales_to_zero: bool = False
    max_queued: int = -1  # negative if the deployment sets none
    refusal: Backpressure = Backpressure()
    balance: str = "least-load"
    fallback: str | None = None  # why the link cannot serve it
    paused: bool = False  # `target_capacity` is 0, so no request wakes it
    ring: RingLayout | None = None  # if Ray's `ConsistentHashRouter` is its router
    # Why `balance` is unlike its Ray router, which then decides unless the user chose a balance.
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
