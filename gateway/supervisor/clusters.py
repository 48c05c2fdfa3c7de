"""The Ray clusters that a gateway serves, each followed through one of its bridges.

Without `clusters` in the configuration there is one, whose name is `UNNAMED`, and workers route by
its table. Otherwise workers get each cluster's table under its name, for the replicas. They route
by the union of those tables, which is made here and sent as the unnamed table.
"""

import asyncio
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from gateway.base import addresses
from gateway.base.request import Address
from gateway.config.schema import Config
from gateway.control import messages as control
from gateway.control.messages import UNNAMED, ClusterState, GatewayLoad, QueueLengths
from gateway.control.records import (
    REPLICA,
    UNHEALTHY,
    AppRecord,
    AppState,
    Change,
    ClusterOptions,
    GrpcServices,
    Snapshot,
)
from gateway.supervisor.admin.status import ClusterOverview
from gateway.supervisor.bridge_client import BridgeClient

logger = logging.getLogger(__name__)

_REVIEW_SECONDS = 0.25
_LOST = "Its cluster does not answer: neither a bridge nor a replica can be reached."


class Clusters:
    def __init__(
        self,
        bridges: Sequence[Address],
        new_client: Callable[..., BridgeClient],
        on_changes: Callable[[Sequence[Change]], None],
        broadcast: Callable[[control.ToWorker], None],
        has_own_bridge: bool,
    ) -> None:
        """`bridges` are those of the unnamed cluster. `on_changes` gets the changes to `table`."""
        self.clients: dict[str, BridgeClient] = {}  # the highest weight first
        self._new_client = new_client
        self._on_changes = on_changes
        self._broadcast = broadcast
        self._has_own_bridge = has_own_bridge
        self._weights: dict[str, float] = {}  # of the clusters in the configuration
        self._tasks: dict[BridgeClient, asyncio.Task[None]] = {}
        self._routes = Snapshot()  # the union as workers have it, without replicas
        self._states = control.ClusterStates((), all_lost=False)
        self._is_starting = not bridges  # until each named cluster has been tried once
        if bridges:
            self.clients[UNNAMED] = new_client(bridges, partial(self._on_cluster_changes, UNNAMED))

    @property
    def table(self) -> Snapshot:
        """The one cluster's, or the union."""
        if UNNAMED in self.clients:
            return self.clients[UNNAMED].table
        return union(() if self._is_starting else [c.table for c in self.clients.values()])

    @property
    def all_lost(self) -> bool:
        """Whether a cluster is lost, and no other has an application to serve."""
        left = [client for client in self.clients.values() if not client.is_lost]
        return len(left) < len(self.clients) and not any(c.table.apps for c in left)

    @property
    def shares(self) -> dict[str, float]:
        """Each bridge divides the rate limits among its gateways. The smallest share is safe."""
        clients = self.clients.values()
        least: dict[str, float] = {}
        for client in [c for c in clients if c.address] or clients:
            least |= {name: min(s, least.get(name, s)) for name, s in client.shares.items()}
        return least

    def configure(self, config: Config) -> None:
        for entry in config.clusters:
            bridges = [addresses.split(bridge) for bridge in entry.bridges]
            if entry.name not in self.clients:
                on_changes = partial(self._on_cluster_changes, entry.name)
                self.clients[entry.name] = self._new_client((), on_changes, may_give_up=False)
            self.clients[entry.name].set_bridges(bridges)
        self._weights = {entry.name: entry.weight for entry in config.clusters}
        names = dict.fromkeys([*self._weights, *self.clients])
        by_weight = sorted(names, key=lambda name: -self._weights.get(name, 0))
        self.clients = {name: self.clients[name] for name in by_weight}
        servers = [
            (model.app, name)
            for model in config.models
            for name in (model.server, model.prefill, model.decode)
            if name
        ]
        for client in self.clients.values():
            client.subscribe(servers)

    async def run(self) -> None:
        """Runs until cancelled, or until a client raises an error that the operator must fix."""
        try:
            while True:
                for client in self.clients.values():
                    if client not in self._tasks:
                        self._tasks[client] = asyncio.create_task(client.run())
                await asyncio.wait(self._tasks.values(), timeout=_REVIEW_SECONDS)
                # A reload may have removed a cluster meanwhile, and its cancellation is no error.
                for task in self._tasks.values():
                    if task.done():
                        task.result()
                self.review()
        finally:
            for task in self._tasks.values():
                task.cancel()

    def review(self, reconfigured: bool = False) -> None:
        """Tell the workers of new weights, and of clusters that have gone or come back."""
        # The first routes, and the removal of a cluster, wait until each cluster has been tried.
        # Otherwise the applications of one that answers a moment later would get 404.
        if UNNAMED not in self.clients and all(c.has_tried for c in self.clients.values()):
            for name in self.clients.keys() - self._weights.keys():
                self._remove(name)
                reconfigured = True
            reconfigured |= self._is_starting
            self._is_starting = False
        self._send_states()
        if reconfigured and UNNAMED not in self.clients:
            self._update_routes()

    def first_messages(self, ready: bool) -> Iterator[control.ToWorker]:
        """All that a new worker must know."""
        yield self._states
        for name, client in self.clients.items():
            if client.connection is not None:
                yield self.table_update(client.table.changes_since(), ready, name)
        if self._routes.options is not None:
            yield self.table_update(self._routes.changes_since(), ready)

    def table_update(
        self, changes: Sequence[Change], ready: bool, cluster: str = UNNAMED
    ) -> control.TableUpdate:
        client = self.clients.get(cluster)
        if client is None or (connection := client.connection) is None:
            return control.TableUpdate(changes, ready, (), False, False, False, cluster)
        return control.TableUpdate(
            changes,
            ready,
            secrets=client.secrets(connection),
            encrypt=client.require_tls,
            own_bridge=self._has_own_bridge,
            bridge_is_local=connection.is_local,
            cluster=cluster,
        )

    def send_load(
        self,
        queued: Sequence[Mapping[str, QueueLengths]],
        demand: dict[str, float],
        apps: Sequence[str],
    ) -> None:
        """`queued` has one item for each worker. A cluster hears only of its own queues."""
        for name, client in self.clients.items():
            lengths = Counter[tuple[str, str]]()
            for by_cluster in queued:
                lengths.update(dict(by_cluster.get(name, ())))
            client.send(GatewayLoad(list(lengths.items()), demand, apps))

    def overviews(self) -> list[ClusterOverview]:
        return [
            ClusterOverview(
                name,
                self._weights.get(name, 0),
                client.address,
                time.monotonic() - client.connection.contact_at if client.connection else None,
                client.is_reachable,
                client.table if client.is_reachable else _marked_as_lost(client.table),
            )
            for name, client in self.clients.items()
        ]

    def warnings(self) -> list[str]:
        found = [warning for client in self.clients.values() for warning in client.warnings]
        for name, client in self.clients.items():
            if client.has_tried and not client.is_reachable and (name or client.connection):
                subject = f"The cluster {name}" if name else "The cluster"
                found.append(f"{subject} does not answer: no bridge and no replica can be reached.")
        routes = self._routes.apps
        owners = {app.route: name for name, app in routes.items()}
        for cluster, client in self.clients.items():
            for name, app in client.table.apps.items():
                if name not in routes and app.route in owners:
                    found.append(
                        f"{name} in {cluster} gets no requests, because {owners[app.route]} has "
                        f"the route {app.route}; give both the same name, or different routes."
                    )
                elif name in routes and app.route != routes[name].route:
                    found.append(
                        f"{name} has the route {app.route} in {cluster}, but is served at "
                        f"{routes[name].route}, its route in a cluster of higher weight."
                    )
        return found

    def _send_states(self) -> None:
        clusters = [
            ClusterState(
                name, self._weights.get(name, 0), bool(c.address), c.is_reachable, c.is_abandoned
            )
            for name, c in self.clients.items()
        ]
        if (states := control.ClusterStates(clusters, self.all_lost)) != self._states:
            self._states = states
            self._broadcast(states)

    def _remove(self, name: str) -> None:
        """Its queued requests move to other clusters, and its open streams finish."""
        client = self.clients.pop(name)
        if task := self._tasks.pop(client, None):
            task.cancel()
        self._broadcast(self.table_update(Snapshot().changes_since(client.table), False, name))
        logger.info("No longer serving the cluster %s.", name)

    def _on_cluster_changes(self, name: str, changes: Sequence[Change]) -> None:
        if name not in self.clients:
            return
        self._send_states()
        if name == UNNAMED:
            self._on_changes(changes)
            return
        self._broadcast(self.table_update(changes, False, name))
        if any(change.kind != REPLICA for change in changes):
            self._update_routes()
        elif not self._is_starting:
            self._on_changes(())  # A first replica makes the gateway ready.

    def _update_routes(self) -> None:
        if not self._is_starting:
            old, self._routes = self._routes, dataclasses.replace(self.table, replicas={})
            self._on_changes(self._routes.changes_since(old))


def union(tables: Iterable[Snapshot]) -> Snapshot:
    """Where tables differ, the first one decides.

    But middleware, a custom ingress or a need for the fallback counts if any table has it, because
    a request might otherwise go round that cluster's own checks.
    """
    merged, owners = Snapshot(), dict[str, str]()
    for table in tables:
        if table.options is not None:
            merged.options = _both_options(merged.options, table.options)
        for key, deployment in table.deployments.items():
            if key not in merged.deployments or merged.deployments[key].fallback:
                merged.deployments[key] = deployment
        for name, app in table.apps.items():
            if name in merged.apps:
                merged.apps[name] = _both_apps(merged.apps[name], app)
            elif owners.setdefault(app.route, name) == name:
                merged.apps[name] = app
        for name, state in table.states.items():
            known = merged.states.get(name)
            merged.states[name] = _both_states(known, state) if known else state
        merged.replicas |= table.replicas
        merged.activity = table.activity | merged.activity
    return merged


def _both_options(first: ClusterOptions | None, second: ClusterOptions) -> ClusterOptions:
    if first is None:
        return second
    grpc = first.grpc
    if not second.grpc.methods.keys() <= grpc.methods.keys():
        files = tuple(dict.fromkeys(grpc.files + second.grpc.files))
        grpc = GrpcServices(second.grpc.methods | grpc.methods, files, grpc.error)
    open_ports = tuple(dict.fromkeys(first.proxy.open_ports + second.proxy.open_ports))
    return replace(
        first,
        grpc=replace(grpc, error=grpc.error or second.grpc.error),
        proxy=replace(first.proxy, open_ports=open_ports),
        tls_files=first.tls_files or second.tls_files,
        has_middleware=first.has_middleware or second.has_middleware,
        finds_models=first.finds_models and second.finds_models,
        losses=tuple(dict.fromkeys(first.losses + second.losses)),
    )


def _both_apps(first: AppRecord, second: AppRecord) -> AppRecord:
    llm = first.llm or second.llm
    if first.llm and second.llm:
        known = {model.id for model in first.llm.models}
        llm = replace(
            first.llm,
            models=(*first.llm.models, *(m for m in second.llm.models if m.id not in known)),
            customised=first.llm.customised or second.llm.customised,
            reason=first.llm.reason or second.llm.reason,
        )
    methods = {*(first.grpc_methods or ()), *(second.grpc_methods or ())}
    return replace(
        first,
        grpc_methods=tuple(sorted(methods)) or first.grpc_methods,
        patterns=tuple(dict.fromkeys(first.patterns + second.patterns)),
        fallback=first.fallback or second.fallback,
        router_difference=first.router_difference or second.router_difference,
        llm=llm,
    )


def _both_states(first: AppState, second: AppState) -> AppState:
    deployments = second.deployments | first.deployments
    for name in first.deployments.keys() & second.deployments.keys():
        one, other = first.deployments[name], second.deployments[name]
        deployments[name] = replace(
            one, running=one.running + other.running, target=one.target + other.target
        )
    return replace(first, deployments=deployments)


def _marked_as_lost(table: Snapshot) -> Snapshot:
    """For the status: a cluster that is gone is unhealthy, whatever it last reported."""
    states = {name: AppState(UNHEALTHY, _LOST) for name in table.apps}
    for name, app in table.states.items():
        deployments = {
            deployment: replace(state, state=UNHEALTHY, message="", running=0)
            for deployment, state in app.deployments.items()
        }
        states[name] = replace(app, state=UNHEALTHY, message=_LOST, deployments=deployments)
    return dataclasses.replace(table, states=states, activity={})
