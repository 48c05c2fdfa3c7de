"""Who sent a request, once a filter has identified them."""

from dataclasses import dataclass, field
from typing import Final

from gateway.base.concurrency import Concurrency
from gateway.base.rates import Limit

# They tell the application who is calling. Clients cannot send them.
NAME_HEADER: Final = b"x-gateway-key-name"
ISSUER_HEADER: Final = b"x-gateway-issuer"


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    name: str
    unique_name: str  # with its issuer before it, if the configuration has several issuers
    priority: int
    apps: frozenset[str]  # may hold "*"
    requests: Limit | None = None
    tokens: Limit | None = None
    concurrency: Concurrency | None = None
    models: frozenset[str] | None = None  # None for all
    issuer: str = ""  # of its token; empty for a key
    is_label: bool = True  # whether metrics have room for its name
    key_digest: bytes = field(default=b"", repr=False)  # empty for a token

    @property
    def label(self) -> str:
        """Its name in metrics, of which there is a bounded number."""
        return self.unique_name if self.is_label else self.issuer

    @property
    def title(self) -> str:
        """How a message to the client begins."""
        return f"The {'caller' if self.issuer else 'key'} {self.name}"

    def may_use(self, app: str) -> bool:
        return app in self.apps or "*" in self.apps

    def may_use_model(self, name: str) -> bool:
        return self.models is None or name in self.models
