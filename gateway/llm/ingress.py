"""One application's OpenAI routes."""

from typing import Protocol

from gateway.config.schema import Config
from gateway.pipeline.trip import Trips
from gateway.policy.cors import Cors
from gateway.policy.keys import Key
from gateway.request import Receiver, Request, Upstream
from gateway.routing.table import App, Table


class Ingress(Protocol):
    cors: Cors | None

    def claims(self, request: Request) -> bool:
        """Whether the gateway serves this route. May set `request.openai` and `request.route`."""

    def open(self, request: Request, receiver: Receiver, key: Key | None) -> Upstream:
        """Must not call the receiver before the upstream is fed or started."""


def ingress_for(app: App, config: Config, table: Table, trips: Trips) -> Ingress | None:
    return None
