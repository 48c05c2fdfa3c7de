"""What the Serve controller says about a cluster, as plain data that is the same on every Ray."""

from typing import Any, NamedTuple

from ...routing.ring import RingLayout
from ..load_report import AutoscalingWindow
from .actor_calls import ReplicaActor

DeploymentKey = tuple[str, str]  # the application's name and the deployment's


class Route(NamedTuple):
    prefix: str
    patterns: tuple[tuple[tuple[str, ...] | None, str], ...] = ()  # methods and a path template
    is_java: bool = False


class RunningReplica(NamedTuple):
    id: str
    node_id: str | None
    node_ip: str
    zone: str | None
    capacity: int
    models: tuple[str, ...]  # multiplexed, sorted
    is_java: bool
    actor: ReplicaActor


class ReplicaSet(NamedTuple):
    replicas: tuple[RunningReplica, ...]
    available: bool  # false if the deployment has failed and has no replica


class DeploymentConfig(NamedTuple):
    scales_to_zero: bool
    max_queued: int  # negative if the deployment sets none
    backpressure: tuple[int | None, float | None] | None  # a full queue's status and Retry-After
    router: str  # the request router's import path
    balance: str | None  # the gateway's name for that router, unless it is a custom one
    autoscaling: AutoscalingWindow | None
    ring: RingLayout | None = None  # of a `ConsistentHashRouter`, with no replica on it yet
    router_difference: str | None = None  # why `balance` would not choose as that router does


class DeploymentUpdate(NamedTuple):
    """A part that has not changed is None."""

    config: DeploymentConfig | None = None
    replica_set: ReplicaSet | None = None


class DeploymentSpec(NamedTuple):
    version: str | None  # of its code
    routes_ingress: bool  # it chooses the replica for its application's requests
    llm_timeout: float | None = None  # what its environment sets for ray.serve.llm's ingress


class Proxies(NamedTuple):
    nodes: tuple[str, ...]  # the addresses of the healthy ones
    host: str
    http_port: int
    grpc_port: int
    moved: dict[str, tuple[int, int]] = {}  # noqa: RUF012  # by node, its own two ports
    open_ports: tuple[tuple[str, str], ...] = ()  # each a host, and a port or a range of ports


class ClusterDescription(NamedTuple):
    options: dict[str, Any]  # Serve's settings, named as the table's `ClusterOptions` names them
    proxies: Proxies
    zones: dict[str, str]  # by node id
    grpc_servicers: tuple[str, ...]  # import paths
    is_recovering: bool = False  # the controller has restarted, and answers no long poll yet
    knows_proxies: bool = True


class Servicers(NamedTuple):
    methods: dict[str, dict[str, Any]]  # by path, the fields of the table's `GrpcMethod`
    files: tuple[bytes, ...]  # descriptors, each after those that it imports
    problems: tuple[str, ...]  # each function or method that was left out, and why


class DeploymentStatus(NamedTuple):
    status: str  # Serve's word, such as UPDATING
    message: str
    running: int  # replicas that have started and are not stopping
    target: int
    has_no_capacity: bool  # `target_capacity` is 0
    lacks: dict[str, float]  # the resources that a replica waits for
    callees: tuple[DeploymentKey, ...]  # those that it holds a handle to, if Serve knows


class AppStatus(NamedTuple):
    status: str  # Serve's word, such as DEPLOY_FAILED
    message: str
    route: str | None
    ingress: str | None
    deployments: dict[str, DeploymentStatus]


class ServeStatus(NamedTuple):
    apps: dict[str, AppStatus]
    draining_nodes: frozenset[str]
