"""What all of a worker's pools share: where it is, its bounds, its clock and its dice."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class RoutingContext:
    clock: Callable[[], float]
    random: Callable[[], float]
    node: str | None = None
    zone: str | None = None
    max_queued: int = 2048
    queue_timeout: float = 60.0
    # Called when a request starts to wait for a deployment that has no replica.
    on_cold_start: Callable[[], None] = field(default=lambda: None)
