"""Serves the table to gateways, and passes their queue lengths to Serve's autoscaler."""

import asyncio
import logging
import math
import secrets
import socket
import time
from collections.abc import Mapping, Sequence

from gateway.base.certificates import new_identity
from gateway.bridge.controller import ControllerWatch
from gateway.bridge.sampler import Sampler
from gateway.bridge.table import TableBuilder
from gateway.config.settings import ClusterSettings
from gateway.control.messages import (
    FullTable,
    Heartbeat,
    Hello,
    Observations,
    Reader,
    Subscribe,
    TableChanges,
    ToBridge,
    sender,
)
from gateway.control.records import Change, DeploymentKey
from gateway.control.shares import Demand, checked, divide
from gateway.ray_compat import names
from gateway.ray_compat.driver import Node
from gateway.ray_compat.load_report import LoadReporter
from gateway.wire.channel import MAX_CONTROL_BLOCK, Channel
from gateway.wire.handshake import Listener, bridge_key

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5
# The first table waits for every agent, or a gateway that changes bridges would lose replicas. It
# is sent anyway after this long without progress, not counting a controller's absence.
_SETTLE_SECONDS = 10.0
_LONGEST_SETTLE = 120.0
_OBSERVATIONS_AT_ONCE = 100  # each may hold tracebacks


class QueueReporter:
    """Tells Serve's autoscaler what waits in one gateway's queues.

    Reports carry the gateway's id, so when another bridge takes over, its reports replace ours.
    """

    def __init__(self, gateway_id: str, watch: ControllerWatch) -> None:
        self._gateway_id = gateway_id
        self._watch = watch
        self._queued: Mapping[DeploymentKey, int] = {}
        self._reporters: dict[DeploymentKey, LoadReporter] = {}

    def update(self, queued: Mapping[DeploymentKey, int]) -> None:
        self._queued = queued
        self.report()

    def report(self) -> None:
        for key in {*self._reporters, *self._queued}:
            config = self._watch.view.configs.get(key)
            window = config.autoscaling if config else None
            if window is None or self._watch.controller is None or names.AUTOSCALING.lost:
                self._reporters.pop(key, None)
                continue
            if key not in self._reporters:
                reporter_id = f"gateway-{self._gateway_id}-{key[0]}-{key[1]}"
                self._reporters[key] = LoadReporter(key, reporter_id)
            reporter, length = self._reporters[key], self._queued.get(key, 0)
            if length != reporter.last_sample or reporter.sample_is_due(window):
                reporter.add(length, window)
            reporter.push(window, at_once=_is_urgent(length, reporter.last_reported))
            if reporter.is_quiet and key not in self._queued:
                del self._reporters[key]


def _is_urgent(length: int, last_reported: float) -> bool:
    """The autoscaler acts on the last length until the next report, so big changes go at once."""
    if not last_reported:
        return length > 0  # a deployment without replicas starts on hearing of a request
    return length <= last_reported / 2


class Subscriber:
    """One connected gateway."""

    def __init__(self, channel: Channel) -> None:
        self.send = sender(channel)
        self.reporter: QueueReporter | None = None
        self.wanted: set[DeploymentKey] = set()
        self.demand: Demand = {}
        self.apps_with_traffic: Sequence[str] = ()
        self.has_table = False

    def send_observations(self, changes: Sequence[Change]) -> None:
        for start in range(0, len(changes), _OBSERVATIONS_AT_ONCE):
            self.send(Observations(changes[start : start + _OBSERVATIONS_AT_ONCE]))


class Bridge:
    def __init__(self, settings: ClusterSettings, tokens: Sequence[str], node: Node) -> None:
        self._settings = settings
        self._keys = [bridge_key(token) for token in tokens or [""]]
        # Agents listen beyond loopback, so they need a secret even when the bridge has none.
        self._own_secret = None if tokens else secrets.token_urlsafe(32)
        self._changed = asyncio.Event()
        self._table = TableBuilder(
            settings, tokens or [str(self._own_secret)], node, self._changed.set
        )
        self._watch = self._table.watch
        self._subscribers: set[Subscriber] = set()
        self._settled = False
        self._pending = math.inf
        self._settle_by = self._settle_limit = math.inf

    async def serve(self, sock: socket.socket) -> None:
        identity = new_identity() if self._settings.encrypt else None
        listener = Listener(sock, lambda: self._keys, self._accept, MAX_CONTROL_BLOCK, identity)
        jobs = [self._watch.run(), self._publish_changes(), self._send_heartbeats()]
        if self._settings.meter:
            sampler = Sampler(self._watch.view, self._apps_with_traffic, self._table.observe)
            jobs.append(sampler.run())
        try:
            await asyncio.gather(*jobs)
        finally:
            listener.close()

    def _apps_with_traffic(self) -> set[str]:
        return {app for subscriber in self._subscribers for app in subscriber.apps_with_traffic}

    def _accept(self, channel: Channel) -> None:
        subscriber = Subscriber(channel)
        self._subscribers.add(subscriber)
        subscriber.send(Hello(self._own_secret))
        channel.start(
            Reader[ToBridge](ToBridge, lambda message: self._on_message(subscriber, message)),
            lambda: self._on_close(subscriber),
        )

    def _on_close(self, subscriber: Subscriber) -> None:
        self._subscribers.discard(subscriber)
        self._update_wanted()

    def _update_wanted(self) -> None:
        self._table.want({key for subscriber in self._subscribers for key in subscriber.wanted})

    def _on_message(self, subscriber: Subscriber, message: ToBridge) -> None:
        if isinstance(message, Subscribe):
            if subscriber.reporter is None:
                subscriber.reporter = QueueReporter(message.gateway, self._watch)
            subscriber.wanted = set(message.deployments)
            self._update_wanted()
            self._changed.set()
        elif subscriber.reporter is not None:
            subscriber.demand = checked(message.demand)
            subscriber.apps_with_traffic = message.apps
            subscriber.reporter.update(dict(message.queued))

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
        changes, observed = self._table.refresh(), self._table.take_observations()
        self._settled = self._settled or self._has_settled()
        for subscriber in self._subscribers if self._settled else ():
            if subscriber.has_table:
                if changes:
                    subscriber.send(TableChanges(changes))
                subscriber.send_observations(observed)
            elif subscriber.reporter is not None:
                subscriber.has_table = True
                subscriber.send_observations(self._table.snapshot.observations())
                subscriber.send(
                    FullTable(self._table.snapshot.changes_since(), self._contact_age())
                )

    def _has_settled(self) -> bool:
        if self._table.snapshot.options is None:
            return False
        pending = self._table.count_pending()
        # The count first rises, as replica lists arrive, so any fall is progress.
        if pending < self._pending or self._watch.is_interrupted:
            self._settle_limit = min(self._settle_limit, time.monotonic() + _LONGEST_SETTLE)
            self._settle_by = min(self._settle_limit, time.monotonic() + _SETTLE_SECONDS)
        self._pending = pending
        return not pending or time.monotonic() > self._settle_by

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            if not self._settled:
                self._changed.set()
            age = self._contact_age()
            subscribers = list(self._subscribers)
            all_shares = divide([subscriber.demand for subscriber in subscribers])
            for subscriber, shares in zip(subscribers, all_shares, strict=True):
                subscriber.send(Heartbeat(age, shares))
                if subscriber.reporter is not None:
                    subscriber.reporter.report()

    def _contact_age(self) -> float | None:
        contact_at = self._watch.contact_at
        return None if contact_at is None else time.monotonic() - contact_at
