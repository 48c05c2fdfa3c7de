"""Serves the table to gateways, and takes their load reports."""

import asyncio
import logging
import math
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gateway.base.certificates import new_identity
from gateway.bridge.autoscaling import QueueReporter
from gateway.bridge.controller import Key
from gateway.bridge.table import Catalog
from gateway.config.settings import ClusterSettings
from gateway.control.shares import Demand, checked, divide
from gateway.control.untyped import difference
from gateway.wire.blocks import MAX_CONTROL_BLOCK
from gateway.wire.channel import Channel
from gateway.wire.handshake import Listener, bridge_key

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5
# The first table waits for every agent, so that it is no worse than the one it replaces. It gives
# up after this long without progress.
_SETTLE_SECONDS = 10.0
_LONGEST_SETTLE = 120.0


class Subscriber:
    """One connected gateway."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.reporter: QueueReporter | None = None
        self.wanted: set[Key] = set()
        self.demand: Demand = {}
        self.has_table = False


class Bridge:
    def __init__(
        self, settings: ClusterSettings, tokens: Sequence[str], options: Mapping[str, Any]
    ) -> None:
        """`options` are facts about this cluster and node, for the table."""
        self._encrypt = settings.encrypt
        self._keys = [bridge_key(token) for token in tokens or [""]]
        # Agents listen beyond loopback, so they need a secret even when the bridge has none.
        self._own_secret = None if tokens else secrets.token_urlsafe(32)
        self._changed = asyncio.Event()
        self._catalog = Catalog(
            settings, tokens or [str(self._own_secret)], options, self._changed.set
        )
        self._watch = self._catalog.watch
        self._subscribers: set[Subscriber] = set()
        self._settled = False
        self._unknowns = math.inf
        self._settle_by = self._last_chance = math.inf

    async def serve(self, sock: socket.socket) -> None:
        identity = new_identity() if self._encrypt else None
        listener = Listener(sock, lambda: self._keys, self._accept, MAX_CONTROL_BLOCK, identity)
        try:
            await asyncio.gather(self._watch.run(), self._publish_changes(), self._beat())
        finally:
            listener.close()

    def _accept(self, channel: Channel) -> None:
        subscriber = Subscriber(channel)
        self._subscribers.add(subscriber)
        channel.send({"type": "hello", "secret": self._own_secret})
        channel.start(
            lambda message: self._on_message(subscriber, message),
            lambda: self._on_close(subscriber),
        )

    def _on_close(self, subscriber: Subscriber) -> None:
        self._subscribers.discard(subscriber)
        self._gather_wishes()

    def _gather_wishes(self) -> None:
        self._catalog.want({key for subscriber in self._subscribers for key in subscriber.wanted})

    def _on_message(self, subscriber: Subscriber, message: Mapping[str, Any]) -> None:
        if message["type"] == "subscribe":
            if subscriber.reporter is None:
                subscriber.reporter = QueueReporter(message["gateway"], self._watch)
            subscriber.wanted = set(message["deployments"])
            self._gather_wishes()
            self._changed.set()
        elif message["type"] == "load" and subscriber.reporter is not None:
            subscriber.demand = checked(message["demand"])
            subscriber.reporter.update(
                {(app, name): int(count) for (app, name), count in message["queued"]}
            )

    async def _publish_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                self._publish()
            except Exception:
                logger.exception("Could not update the table; the last one stays in force.")
                await asyncio.sleep(1)
                self._changed.set()

    def _publish(self) -> None:
        changes = self._catalog.refresh()
        self._settled = self._settled or self._has_settled()
        for subscriber in self._subscribers if self._settled else ():
            if subscriber.has_table:
                if changes:
                    subscriber.channel.send({"type": "changes", "changes": changes})
            elif subscriber.reporter is not None:
                subscriber.has_table = True
                everything = difference({}, self._catalog.records)
                table = {"changes": everything, "contact_age": self._contact_age()}
                subscriber.channel.send({"type": "table", **table})

    def _has_settled(self) -> bool:
        if not self._catalog.records:
            return False
        unknowns = self._catalog.count_unknowns()
        # The count first rises, as replica lists arrive, so any fall is progress.
        if unknowns < self._unknowns:
            self._last_chance = min(self._last_chance, time.monotonic() + _LONGEST_SETTLE)
            self._settle_by = min(self._last_chance, time.monotonic() + _SETTLE_SECONDS)
        self._unknowns = unknowns
        return not unknowns or time.monotonic() > self._settle_by

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
            if not self._settled:
                self._changed.set()
            age = self._contact_age()
            subscribers = list(self._subscribers)
            for subscriber, shares in zip(
                subscribers, divide([subscriber.demand for subscriber in subscribers]), strict=True
            ):
                subscriber.channel.send({"type": "beat", "contact_age": age, "shares": shares})
                if subscriber.reporter is not None:
                    subscriber.reporter.report()

    def _contact_age(self) -> float | None:
        contact_at = self._watch.contact_at
        return None if contact_at is None else time.monotonic() - contact_at
