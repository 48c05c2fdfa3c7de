"""Keeps the table, and serves it to gateways."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gateway.certificates import new_identity
from gateway.cluster import publish
from gateway.cluster.autoscaling import QueueReporter
from gateway.cluster.controller import ControllerWatch, Key
from gateway.cluster.installer import Installer
from gateway.cluster.llm_discovery import LlmDiscovery
from gateway.policy.shares import Demand, divide
from gateway.routing.records import Records, difference
from gateway.settings import ClusterSettings
from gateway.wire.channel import Channel
from gateway.wire.frames import MAX_CONTROL_BLOCK
from gateway.wire.handshake import Listener, bridge_key

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5
# The first table waits this long for every agent, so that it is no worse than the one it replaces.
_SETTLE_SECONDS = 10.0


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
        self._options = {**options, "encrypt": settings.encrypt}
        self._changed = asyncio.Event()
        self._watch = ControllerWatch(self._changed.set)
        self._llm = LlmDiscovery(self._changed.set)
        self._installer = Installer(
            tokens or [str(self._own_secret)], settings.link_ports, self._encrypt, self._changed.set
        )
        self._subscribers: set[Subscriber] = set()
        self._records: Records = {}
        self._settle_by: float | None = None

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
            lambda: self._subscribers.discard(subscriber),
        )

    def _on_message(self, subscriber: Subscriber, message: Mapping[str, Any]) -> None:
        if message["type"] == "subscribe":
            if subscriber.reporter is None:
                subscriber.reporter = QueueReporter(message["gateway"], self._watch)
            subscriber.wanted = set(message["deployments"])
            self._changed.set()
        elif message["type"] == "load" and subscriber.reporter is not None:
            subscriber.demand = message["demand"]
            subscriber.reporter.update(dict(message["queued"]))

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
        view = self._watch.view
        if view.routes is None:
            return
        self._llm.follow(view, self._watch.controller)
        wanted = {key for subscriber in self._subscribers for key in subscriber.wanted}
        wanted &= view.description["deployments"].keys()
        keys = {*view.routes, *self._llm.deployments(), *wanted}
        self._watch.watch(keys)
        replicas = {
            publish.replica_id(info): info
            for key in keys
            for info in view.replicas.get(key, ())
            if not info.is_cross_language
        }
        self._installer.follow(replicas, view.services.get("methods", {}))
        if not self._records and not self._has_settled(keys):
            return

        records = publish.cluster_records(view, self._options)
        for key in keys:
            records |= publish.deployment_records(view, key, self._installer.installations)
        for (kind, name), app in publish.app_records(view, records).items():
            records[kind, name] = {**app, **self._llm.app_fields(name)}
        changes, self._records = difference(self._records, records), records
        for subscriber in self._subscribers:
            if subscriber.has_table:
                if changes:
                    subscriber.channel.send({"type": "changes", "changes": changes})
            elif subscriber.reporter is not None:
                subscriber.has_table = True
                table = {"changes": difference({}, records), "contact_age": self._contact_age()}
                subscriber.channel.send({"type": "table", **table})

    def _has_settled(self, keys: set[Key]) -> bool:
        if self._settle_by is None:
            self._settle_by = time.monotonic() + _SETTLE_SECONDS
            asyncio.get_running_loop().call_later(_SETTLE_SECONDS + 0.1, self._changed.set)
        agents = self._installer.installations.values()
        return time.monotonic() > self._settle_by or (
            self._llm.settled
            and keys <= self._watch.view.configs.keys()
            and all(agent.port or agent.error for agent in agents)
        )

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS)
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
