"""What a bridge sees of each application, for the status. No request is routed by it.

The rules of `records` for the wire format apply.
"""

from msgspec import field

from gateway.control.records import DeploymentKey, Record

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
    deployments: dict[str, DeploymentState] = field(default_factory=dict)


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
    not_carried: dict[str, int] = field(default_factory=dict)  # by reason, in all


class Activity(Record, frozen=True):
    """A deployment's last seconds, from all callers, scaled up from a sample of its replicas."""

    replicas: int
    sample: tuple[SampledReplica, ...]
    per_second: float = 0  # calls that ended
    errors_per_second: float = 0
    busy: float = 0  # the seconds that those calls took, per second
    calls: tuple[HandleCalls, ...] = ()
