"""What the admin port may know about its gateway."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gateway.config.schema import Config
from gateway.control.child_messages import WorkerState
from gateway.control.snapshot import Snapshot

# Why the gateway is not running exactly as its files say.
PENDING_REASONS = ("refused", "restart", "unfinished", "certificate", "misnamed")


@dataclass(frozen=True)
class Overview:
    gateway_id: str
    ready: bool
    draining: bool
    bridge: str | None  # the address of the bridge that is connected now
    contact_age: float | None  # seconds since the controller was last heard, through any bridge
    table: Snapshot
    fallbacks: Mapping[str, str]  # why, by application
    warnings: list[str]
    worker_restarts: int
    workers: list[WorkerState]
    config: Config = field(default_factory=Config)
    pending: Sequence[str] = ()  # which of `PENDING_REASONS` hold; each has a warning too
    loosened: Sequence[str] = ()  # the guards that the last reload removed or widened
