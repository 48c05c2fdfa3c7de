"""What the admin port may know about its gateway."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gateway.control.untyped import Records


@dataclass(frozen=True)
class Overview:
    gateway_id: str
    ready: bool
    draining: bool
    bridge: str | None  # the address of the bridge that is connected now
    contact_age: float | None  # seconds since the controller was last heard, through any bridge
    records: Records
    fallbacks: Mapping[str, str]  # why, by application
    warnings: list[str]
    worker_restarts: int
    workers: list[Mapping[str, Any]]  # from `worker_state.describe`
