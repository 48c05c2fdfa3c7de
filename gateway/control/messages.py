"""The messages between a supervisor and its workers, its children and its bridges.

On a channel each message is a map, whose `type` names its class. A reader skips the types and the
fields that it does not know, so a new field needs a default. Any other change to what a bridge
and a supervisor exchange needs a new `wire.handshake.VERSION`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Struct

from gateway.base.certificates import Certificate
from gateway.config.settings import ClusterSettings, Settings
from gateway.control.records import Change, DeploymentKey
from gateway.wire.channel import Channel

UNNAMED = ""  # in place of a cluster's name; see `supervisor/clusters.py`

QueueLengths = Sequence[tuple[DeploymentKey, int]]


class Message(Struct, tag_field="type"):
    pass


M = TypeVar("M", bound=Message)


def encode(message: Struct) -> Any:
    """Plain data, for msgpack."""
    return msgspec.to_builtins(message, builtin_types=(bytes,))


def sender(channel: Channel) -> Callable[[Message], None]:
    return lambda message: channel.send(encode(message))


class Reader(Generic[M]):
    """A channel's `on_frame`. `union` holds the classes of message that this end takes."""

    def __init__(self, union: Any, on_message: Callable[[M], None]) -> None:
        self._classes = {cls.__struct_config__.tag: cls for cls in get_args(union) or [union]}
        self._on_message = on_message

    def __call__(self, frame: Any) -> None:
        if cls := self._classes.get(frame["type"]):
            self._on_message(msgspec.convert(frame, cls))


# From a supervisor to a bridge


class Subscribe(Message, tag="subscribe"):
    gateway: str  # its id
    deployments: Sequence[DeploymentKey]  # wanted in the table, beside those the bridge finds


class GatewayLoad(Message, tag="load"):
    queued: QueueLengths
    demand: dict[str, float]  # what clients ask of each rate limit; see `shares.Demand`
    apps: Sequence[str]  # those that have traffic


ToBridge = Subscribe | GatewayLoad


# From a bridge to a supervisor


class Hello(Message, tag="hello"):
    secret: str | None  # what link keys derive from, if the bridge has no token


class FullTable(Message, tag="table"):
    changes: Sequence[Change]  # from an empty table; the reader calls `parse_changes`
    contact_age: float | None  # seconds since the bridge last heard the controller


class TableChanges(Message, tag="changes"):
    changes: Sequence[Change]  # the reader calls `parse_changes`


class Observations(Message, tag="observed"):
    changes: Sequence[Change]  # of states and activity; the reader calls `parse_changes`


class Heartbeat(Message, tag="beat"):
    contact_age: float | None
    shares: dict[str, float]  # this gateway's part of each rate limit


FromBridge = Hello | FullTable | TableChanges | Observations | Heartbeat


# What a child reads when it starts


class WorkerBootstrap(Struct):
    settings: Settings
    listeners: Sequence[int]  # the HTTP sockets' descriptors
    buckets: int  # the descriptor of the rate limits' shared memory
    grpc_addresses: Sequence[str]
    tls: bool


class BridgeBootstrap(Struct):
    settings: ClusterSettings
    tokens: Sequence[str]
    listener: int


# To a worker


class TableUpdate(Message, tag="table"):
    changes: Sequence[Change]  # the reader calls `parse_changes`
    ready: bool
    secrets: Sequence[str]  # what link keys derive from
    encrypt: bool
    own_bridge: bool  # the bridge is this gateway's child, so it shares our node
    bridge_is_local: bool  # it is reached over loopback
    cluster: str = UNNAMED


class ClusterState(Struct, frozen=True):
    name: str
    weight: float
    connected: bool  # to a bridge, so that a deployment can wake from zero
    reachable: bool  # its controller has been heard lately, or else a replica answers
    abandoned: bool  # its controller has been silent for so long that no new replica is expected


class ClusterStates(Message, tag="clusters"):
    clusters: Sequence[ClusterState]  # the highest weight first
    all_lost: bool  # nothing can be served, so the health check fails


class ConfigUpdate(Message, tag="config"):
    config: dict[str, Any]
    buckets: dict[str, int]  # each key's place in shared memory


class CertificateUpdate(Message, tag="certificate"):
    """The last certificate that loaded, so that a new worker does not depend on the files."""

    certificate: Certificate | None


class Shares(Message, tag="shares"):
    shares: dict[str, float]


class ProviderKeys(Message, tag="provider keys"):
    key_sets: dict[str, str]  # each identity provider's JSON Web Key Set, by its source


class KeysFetched(Message, tag="keys fetched"):
    """A fetch has ended. If it changed the keys, `ProviderKeys` came first."""

    source: str
    began_at: float  # by the monotonic clock, which the processes of one machine share
    succeeded: bool


class StartServing(Message, tag="serve"):
    """The worker has been told all that it needs, and may accept connections."""


class Drain(Message, tag="drain"):
    """Fail health checks, but keep serving."""


class Stop(Message, tag="stop"):
    """Accept no more connections, finish the open requests, and exit."""


class Describe(Message, tag="describe"):
    """Asks for a `WorkerState`."""


ToWorker = (
    TableUpdate
    | ClusterStates
    | ConfigUpdate
    | CertificateUpdate
    | Shares
    | ProviderKeys
    | KeysFetched
    | StartServing
    | Drain
    | Stop
    | Describe
)


# From a child

Labels = tuple[str, ...]


class ServeAddresses(Struct, frozen=True):
    """Where the gateway serves in the place of Serve's proxy. An empty host means the default."""

    http: tuple[str, int] | None = None
    grpc: tuple[str, int] | None = None


class Started(Message, tag="started"):
    engine: str = ""  # a worker's: which one, and why
    warnings: Sequence[str] = ()  # a worker's, for the status
    own_cluster: bool = False  # a bridge's: it started Ray itself
    addresses: ServeAddresses = ServeAddresses()  # a bridge's


class GaveUp(Message, tag="gave up"):
    message: str  # for the operator
    final: bool = False  # another try would fail too
    expected: bool = False  # the cause is no fault, such as a Ray node that was stopped


class FailedRequest(Struct):
    application: str
    time: float  # seconds since 1970
    request_id: str
    status: str
    replica: str
    exception: str  # its type; the text stays in the replica's log
    reason: str  # if the gateway itself ended the request


class Measurements(Struct):
    """What a worker recorded since its last report. Names are keys of `telemetry.METRICS`."""

    counts: Sequence[tuple[str, Labels, float]] = ()
    histograms: Sequence[tuple[str, Labels, Sequence[int], float]] = ()  # bucket counts, and a sum
    # By application, its latest requests: when each ended, and how long it took.
    intervals: dict[str, Sequence[tuple[float, float]]] = {}
    last_errors: Sequence[FailedRequest] = ()


class Report(Message, tag="report"):
    urgent: bool  # a request waits for a deployment that has no replica
    queued: dict[str, QueueLengths]  # by cluster
    demand: dict[str, float]
    measured: Measurements


class WantKeys(Message, tag="want keys"):
    """A token has a key id that the keys from this source lack."""

    source: str


class LinkState(Struct):
    state: str
    ongoing: int
    stats: dict[str, float]  # the replica's own
    ejected: str | None = None  # why it is out of the rotation


class WorkerState(Message, tag="state"):
    pid: int
    busy: float
    memory_bytes: int | None
    ongoing: dict[str, int]  # by protocol
    connections: int
    queued: QueueLengths  # of all clusters together
    links: dict[str, LinkState]  # by replica id


FromChild = Started | GaveUp | Report | WantKeys | WorkerState
