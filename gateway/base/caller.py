"""Who sent a request, once a filter has identified them."""

from dataclasses import dataclass
from typing import Final

from gateway.base.rates import Limit

# Tells the application who is calling. Clients cannot send it.
NAME_HEADER: Final = b"x-gateway-key-name"


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    name: str
    priority: int
    apps: frozenset[str]  # may hold "*"
    requests: Limit | None = None
    tokens: Limit | None = None

    def may_use(self, app: str) -> bool:
        return app in self.apps or "*" in self.apps
