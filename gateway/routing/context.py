"""What all of a process's pools share: where it is, its queue limits, its clock and randomness."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .replica import Replica


class Locality(NamedTuple):
    node: str | None = None
    zone: str | None = None


@dataclass
class RoutingContext:
    clock: Callable[[], float]
    random: Callable[[], float]
    locality: Locality = field(default_factory=Locality)
    max_queued: int = 2048
    queue_timeout: float = math.inf
    # Called when a request starts to wait for a deployment that has no replica.
    on_cold_start: Callable[[], None] = field(default=lambda: None)
    # Called with the application and the deployment, when a replica is ejected or restored.
    on_outlier: Callable[[str, str, Replica], None] = field(default=lambda *_: None)
