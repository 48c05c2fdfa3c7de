"""What a gateway's supervisor and a bridge tell each other. Releases may differ by one."""

from collections.abc import Sequence

from gateway.control.codec import Message
from gateway.control.records import DeploymentKey
from gateway.control.snapshot import Change


class Subscribe(Message, tag="subscribe"):
    gateway: str  # its id
    deployments: Sequence[DeploymentKey]  # wanted in the table, beside those the bridge finds


class Load(Message, tag="load"):
    queued: Sequence[tuple[DeploymentKey, int]]
    demand: dict[str, float]  # see `shares`
    apps: Sequence[str] = ()  # those that have traffic


ToBridge = Subscribe | Load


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
