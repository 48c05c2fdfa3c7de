"""A worker without its listeners: the table, the links and the filters, kept up to date."""

import asyncio
import logging
import math
import os
import random
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import msgspec

from gateway.base.rates import Buckets
from gateway.base.stream import Handler
from gateway.config.schema import Config
from gateway.config.settings import Settings
from gateway.control import messages as control
from gateway.control.messages import LinkState, WorkerState
from gateway.control.records import APP, DEPLOYMENT, OPTIONS, DeploymentKey, parse_changes
from gateway.filters.observability import Directory
from gateway.proxy import exchange
from gateway.proxy.clusters import ClusterLinks, Clusters, configure_pool
from gateway.proxy.router import Router
from gateway.proxy.table import Table
from gateway.routing.replica import Locality, Replica, RoutingContext
from gateway.telemetry.recorder import Recorder
from gateway.transport.link_request import UpstreamContext
from gateway.transport.memory import BufferAccount, resident_bytes
from gateway.wire.link import Link
from gateway.worker.chains import Policies

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5


def _link_state(replica: Replica, link: Link) -> LinkState:
    if replica.stopping:
        state = "stopping"
    elif replica.unreachable:
        state = "unreachable"
    else:
        state = "idle" if link.channel is None else "open"
    return LinkState(state, min(replica.inflight, replica.capacity), link.stats, replica.ejected)


class DataPlane:
    def __init__(
        self, settings: Settings, buckets: Buckets, send: Callable[[control.FromChild], None]
    ) -> None:
        """`send` reaches the control plane, whose messages come to `on_message`."""
        self.config = Config()
        self.buffers = BufferAccount(self.config.limits)
        self.recorder = recorder = Recorder(settings)
        self.table = Table(
            RoutingContext(
                time.monotonic,
                random.random,
                on_cold_start=self._report_soon,
                on_outlier=self._on_outlier,
            )
        )
        self.router = Router(self.table)
        self.clusters = Clusters(self.router)
        self.links = ClusterLinks(self.clusters, msgspec.msgpack.Encoder().encode)
        self.directory = Directory(self.router)
        upstreams = UpstreamContext(
            self.links, self.buffers, recorder.open_requests, recorder.count_retry
        )
        self.handle: Handler = partial(exchange.handle, self.router, upstreams, recorder)
        self.policies = Policies(
            settings, buckets, self.router, upstreams, recorder, self.directory, send
        )
        self._settings = settings
        self._send = send
        self._is_stopping = False
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        self.policies.build_routes()

    def on_message(self, message: control.ToWorker) -> None:
        match message:
            case control.TableUpdate():
                self._apply_table(message)
            case control.ClusterStates():
                self.clusters.set_states(message.clusters)
                self.directory.all_lost = message.all_lost
            case control.ConfigUpdate():
                self._apply_config(message)
            case control.Shares():
                self.policies.set_shares(message.shares)
            case control.ProviderKeys():
                self.policies.set_provider_keys(message.key_sets)
            case control.KeysFetched():
                self.policies.key_fetches.on_fetched(message)
            case control.Drain():
                self._is_stopping = self.directory.draining = True
            case control.Describe():
                self._report()
                self._send(self._describe())

    def connections(self) -> int:
        """How many clients are connected. Only a subclass with listeners knows."""
        return 0

    def settings_changed(self) -> None:
        """The configuration or the cluster's options have changed."""
        self.policies.build_routes()

    async def close(self) -> None:
        self._timer.cancel()
        self.links.close()
        for cluster in self.clusters.by_name.values():
            await cluster.fallback.close()
        await self.policies.close()
        self._report()
        self.recorder.close()

    def _apply_table(self, update: control.TableUpdate) -> None:
        cluster, changes = self.clusters.get(update.cluster), list(parse_changes(update.changes))
        table = cluster.table
        cluster.secrets, cluster.fallback.bridge_is_local = update.secrets, update.bridge_is_local
        # Apply these settings before the table, as a new replica gets waiting requests at once.
        for kind, key, record in changes:
            if kind == OPTIONS and record is not None:
                cluster.require_tls = update.encrypt or record.encrypt
                # Only a bridge of our own is known to share our node.
                node = record.node if update.own_bridge and record.prefer_node else None
                zone = record.zone if update.own_bridge and record.prefer_zone else None
                node_drains = update.own_bridge and record.draining
                self.directory.draining = self._is_stopping or node_drains
                table.context.locality = Locality(node, self._settings.zone or zone)
            elif kind == DEPLOYMENT and record is not None:
                configure_pool(table.pool(*key), self.config)
        table.apply(changes)
        self.clusters.forget()
        if table is not self.table:
            return
        self.router.forget(key for kind, key, _ in changes if kind == APP)
        self.router.forget(key[0] for kind, key, _ in changes if kind == DEPLOYMENT)
        self.directory.ready = update.ready
        if any(change.kind == OPTIONS for change in changes):
            self.settings_changed()

    def _apply_config(self, update: control.ConfigUpdate) -> None:
        config = self.config = Config.model_validate(update.config)
        self.buffers.limits = config.limits
        self.table.context.max_queued = config.limits.max_queued
        self.table.context.queue_timeout = config.limits.queue_timeout or math.inf
        self.clusters.configure(config)
        self.policies.configure(config, update.buckets)
        self.settings_changed()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        self.links.check()
        self.clusters.review_queues()
        self._report()

    def _on_outlier(self, app: str, deployment: str, replica: Replica) -> None:
        if replica.ejected is None:
            logger.info("Replica %s of %s is back in the rotation.", replica.id, app)
        else:
            self.recorder.count("ejections", (app, deployment, replica.ejected))
            message = "Replica %s of %s is %s, unlike its peers, and leaves the rotation."
            logger.warning(message, replica.id, app, replica.ejected)

    def _report_soon(self) -> None:
        self._loop.call_soon(self._report, True)

    def _report(self, urgent: bool = False) -> None:
        demand = self.policies.take_demand()
        queued = self._queue_lengths()
        self._send(control.Report(urgent, queued, demand, self.recorder.take_report()))

    def _describe(self) -> WorkerState:
        """For the status page and the gauges. It omits the table, which may be very large."""
        links = self.links.by_replica
        queued = Counter[DeploymentKey]()
        for lengths in self._queue_lengths().values():
            queued.update(dict(lengths))
        return WorkerState(
            pid=os.getpid(),
            busy=self.recorder.loop_monitor.busy,
            memory_bytes=resident_bytes(),
            ongoing=dict(self.recorder.ongoing),
            connections=self.connections(),
            queued=list(queued.items()),
            links={replica.id: _link_state(replica, link) for replica, link in links.items()},
        )

    def _queue_lengths(self) -> dict[str, control.QueueLengths]:
        return {
            name: [((pool.app, pool.name), pool.queue.size) for pool in each.table.waiting_pools()]
            for name, each in self.clusters.by_name.items()
        }
