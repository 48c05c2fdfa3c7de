"""Chooses a request's cluster, and moves the request on while it has not started.

The filters see one route for an application, whichever clusters have it. Each cluster has a table
of its own, with its own pools and queues, so a cluster is chosen only when the request connects.

Of the clusters that can serve the request, one is drawn by weighted rendezvous hashing. A session
draws the same in every gateway. So it stays in one cluster, and a change of weights moves no more
sessions than it must.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, Request
from gateway.base.stream import Downstream, Upstream
from gateway.config.schema import Config
from gateway.control.messages import UNNAMED, ClusterState
from gateway.proxy.ingress_router import is_routed, link_request
from gateway.proxy.router import Fallback, Router, fallback_reason
from gateway.proxy.table import Table
from gateway.routing.pool import Pool, RejectReason
from gateway.routing.replica import Replica
from gateway.routing.ring import stable_hash
from gateway.transport.link_request import QUEUED, UpstreamContext, UpstreamRequest
from gateway.wire.channel import Channel, Pack
from gateway.wire.link import Links

_ABANDONED = Failure(
    Reason.UNAVAILABLE, "No replica can be reached, and the cluster does not answer.", retry_after=1
)


def configure_pool(pool: Pool, config: Config) -> None:
    settings = config.app(pool.app)
    pool.set_balance(settings.balance)
    pool.set_max_per_replica(settings.max_per_replica)


class Cluster:
    """What a worker knows of one cluster."""

    def __init__(self, table: Table, fallback: Fallback) -> None:
        self.table = table
        self.fallback = fallback
        self.state = ClusterState(table.cluster, 0, connected=True, reachable=True, abandoned=False)
        self.secrets: Sequence[str] = ()
        self.require_tls = False

    def can_serve(self, pool: Pool) -> bool:
        """Running replicas serve even without a bridge. Starting one from zero needs the bridge."""
        state, record = self.state, self.table.deployments.get((pool.app, pool.name))
        if record is None or not record.available or not state.reachable:
            return False
        if pool.has_usable_replica():
            return True
        # The table lists no replica of a deployment in which the agent cannot run.
        if record.fallback:
            return not pool.replicas and not record.paused
        can_wake = record.scales_to_zero and state.connected and not state.abandoned
        return can_wake and not record.paused and pool.is_cold()


class Place(NamedTuple):
    """Where one cluster would serve a request."""

    cluster: Cluster
    pool: Pool
    fallback: str | None = None  # why the request would go through Serve's proxy
    decode: Pool | None = None  # where its next leg would go, after prefill

    def can_serve(self) -> bool:
        cluster = self.cluster
        if self.fallback and not cluster.fallback.hosts():
            return False
        return cluster.can_serve(self.pool) and (not self.decode or cluster.can_serve(self.decode))

    def may_have(self, grpc_method: str) -> bool:
        if (app := self.cluster.table.apps.get(self.pool.app)) is None:
            return False
        return app.record.grpc_methods is None or grpc_method in app.record.grpc_methods

    def keeps(self, request: Request) -> bool:
        """Whether a sticky session's replica is here, and is worth waiting for."""
        if request.home not in self.pool.replicas:
            return False
        return self.can_serve() if request.may_leave_home else self.cluster.state.reachable


class Clusters:
    def __init__(self, router: Router) -> None:
        """The router's table is the unnamed cluster's, or else the union of the named ones."""
        self.by_name = {UNNAMED: Cluster(router.table, router.fallback)}
        self._router = router
        self._in_use: list[Cluster] = []  # the named ones, with the highest weight first
        self._config = Config()
        self._header = b""
        # The places of each ingress, by its application, whether it is for gRPC, and the model.
        self._ingresses: dict[tuple[str, bool, str], list[Place]] = {}

    # From the control plane

    def get(self, name: str) -> Cluster:
        """A cluster that has been removed stays here, empty, for its links that are still open."""
        if name not in self.by_name:
            table = Table(self._router.table.context, name)
            self.by_name[name] = Cluster(table, Fallback(table))
        return self.by_name[name]

    def configure(self, config: Config) -> None:
        self._config, self._header = config, (config.cluster_header or "").lower().encode()
        self._router.clusters = self if config.clusters else None
        self.forget()
        for cluster in self.by_name.values():
            for pool in cluster.table.pools.values():
                configure_pool(pool, config)

    def set_states(self, states: Sequence[ClusterState]) -> None:
        for state in states:
            self.get(state.name).state = state
        self._in_use = [self.by_name[state.name] for state in states if state.name]
        self._router.table.members = [cluster.table for cluster in self._in_use]
        self.forget()

    def forget(self) -> None:
        """Call this when a cluster's table has changed."""
        self._ingresses.clear()

    def review_queues(self) -> None:
        """Move or refuse the requests that wait where no replica will take them."""
        for cluster in self.by_name.values():
            for pool in cluster.table.waiting_pools():
                pool.expire()
                is_abandoned = cluster.state.abandoned and not pool.has_usable_replica()
                if not is_abandoned and (not self._in_use or cluster.can_serve(pool)):
                    continue
                for waiter in list(pool.queue):
                    if isinstance(waiter, ClusterRequest) and waiter.leave_queue():
                        continue
                    if is_abandoned and isinstance(waiter, UpstreamRequest):
                        waiter.shed(_ABANDONED)

    # Requests

    def to_ingress(
        self, upstreams: UpstreamContext, request: Request, downstream: Downstream, model: str = ""
    ) -> Upstream | Failure:
        """With a `model`, clusters whose application has only other models are left out."""
        find = partial(self._ingresses_for, request, model)
        return self._connect(upstreams, request, downstream, find)

    def _ingresses_for(self, request: Request, model: str) -> Sequence[Place]:
        key = (request.info.app, request.protocol == GRPC, model)
        if (places := self._ingresses.get(key)) is None:
            places = self._ingresses[key] = list(self._find_ingresses(*key))
        if request.protocol == GRPC:
            return [place for place in places if place.may_have(request.method)] or places
        return places

    def _find_ingresses(self, name: str, grpc: bool, model: str) -> Iterator[Place]:
        for cluster in self._in_use:
            if (app := cluster.table.apps.get(name)) is None:
                continue
            record = app.record
            reason = fallback_reason(name, record, cluster.table.options, self._config, grpc)
            # Serve's proxy matches the path again, and knows only its own cluster's route.
            served = self._router.table.apps.get(name, app).record
            if reason and not grpc and record.route != served.route:
                continue
            if not model or not record.llm or any(each.id == model for each in record.llm.models):
                yield Place(cluster, app.pool, reason)

    def to_server(
        self,
        upstreams: UpstreamContext,
        request: Request,
        downstream: Downstream,
        deployments: Sequence[str],
        model: str = "",
        only: str = "",
    ) -> Upstream | Failure:
        """For one leg of a request for a model, which goes to the first of `deployments`.

        A second deployment is the next leg's, and the chosen cluster must have both. That leg then
        passes the cluster's name as `only`. With a `model`, each cluster's own server for it is
        used in place of `deployments`, because releases of Ray name that server differently.
        """
        name = request.info.app

        def place_in(cluster: Cluster) -> Place | None:
            table, servers = cluster.table, deployments
            if model:
                llm = table.apps[name].record.llm if name in table.apps else None
                servers = [each.server for each in (llm.models if llm else ()) if each.id == model]
            records = [table.deployments.get((name, server)) for server in servers]
            if not records or any(record is None or record.fallback for record in records):
                return None
            first, *others = (table.pools[name, server] for server in servers)
            return Place(cluster, first, decode=others[0] if others else None)

        def find() -> list[Place]:
            return list(filter(None, map(place_in, self._in_use)))

        return self._connect(upstreams, request, downstream, find, "llm", only)

    def _connect(
        self,
        upstreams: UpstreamContext,
        request: Request,
        downstream: Downstream,
        find: Callable[[], Sequence[Place]],
        kind: str = "",
        only: str = "",
    ) -> Upstream | Failure:
        """`kind` is "llm" for a call to a model's server. `only` names the cluster to use."""
        places = find()
        if self._header and not only:
            only = (request.header(self._header) or b"").decode("latin-1")
        if only:
            places = [place for place in places if place.pool.cluster == only]
        if not places:
            if only and all(cluster.state.name != only for cluster in self._in_use):
                return Failure(Reason.NOT_FOUND, f"No cluster has the name {only[:64]!a}.")
            where = f"The cluster {only[:64]!a} does not have" if only else "No cluster has"
            return Failure(Reason.NOT_FOUND, f"{where} what this request asks for.")
        place = places[0] if len(places) == 1 else _choose(places, request)
        request.info.cluster = place.pool.cluster
        if not kind:
            request.info.deployment = place.pool.name
        if place.fallback:
            fallback = place.cluster.fallback
            return fallback.connect(request, downstream, place.fallback, upstreams.buffers)
        # A request that is left to one cluster's ingress router stays in that cluster.
        table = place.cluster.table
        if only or is_routed(table, place.pool, request):
            return link_request(upstreams, table, place.pool, request, downstream, kind)
        return ClusterRequest(upstreams, place, request, downstream, kind, find)


def _choose(places: Sequence[Place], request: Request) -> Place:
    for place in places if request.home else ():
        if place.keeps(request):
            return place
    if drawn := _draw(places, request.session_id):
        return drawn
    # None can serve it now, so it waits where a replica may yet come.
    return max(places, key=lambda each: (each.cluster.state.reachable, each.pool.config.available))


def _draw(places: Iterable[Place], session_id: str) -> Place | None:
    """One that can serve, by weight. The first of weight 0 is taken only if there is no other."""
    best, least = None, math.inf
    for place in places:
        state, distance = place.cluster.state, math.inf
        if state.weight:
            if session_id:
                key = f"cluster {state.name} {session_id}".encode(errors="replace")
                point = stable_hash(key) / 2**32
            else:
                point = random.random()
            # The least of these exponential draws falls to a cluster in proportion to its weight.
            distance = -math.log1p(-point) / state.weight
        if (best is None or distance < least) and place.can_serve():
            best, least = place, distance
    return best


class ClusterRequest(UpstreamRequest):
    """A request that goes on to another cluster if its own cannot serve it, or has a full queue."""

    __slots__ = ("_find", "_place", "_refused_by", "_waited")

    def __init__(
        self,
        upstreams: UpstreamContext,
        place: Place,
        request: Request,
        downstream: Downstream,
        kind: str,
        find: Callable[[], Sequence[Place]],
    ) -> None:
        """`find` lists the places afresh, because a reload may add one while the request waits."""
        super().__init__(upstreams, place.pool, request, downstream, kind)
        self._place, self._find = place, find
        self._refused_by: tuple[Pool, ...] = ()
        self._waited = 0.0  # in the clusters that it has left

    def leave_queue(self) -> bool:
        """Go to another cluster, if one can serve. Returns whether the request has left."""
        if self._state is not QUEUED:
            return True
        if place := self._next_place():
            self._pool.withdraw(self)
            self._move_to(place)
        return place is not None

    def on_rejected(self, why: RejectReason) -> None:
        # A session's state is in its cluster, so a full queue is no reason for it to move.
        request = self.request
        may_move = why is RejectReason.UNAVAILABLE or (
            why is RejectReason.QUEUE_FULL and not (request.session_id or request.home)
        )
        if may_move and (place := self._next_place()):
            self._refused_by += (self._pool,)
            self._move_to(place)
        else:
            super().on_rejected(why)

    def on_open(self, channel: Channel, stream_id: int, granted: bool) -> bool:
        is_sent = super().on_open(channel, stream_id, granted)
        self.request.info.queue_seconds += self._waited
        return is_sent

    def _resubmit(self) -> None:
        if not self._place.can_serve() and (place := self._next_place()):
            self._move_to(place)
        else:
            super()._resubmit()

    def _next_place(self) -> Place | None:
        """Only a plain link will do: the request cannot switch to a proxy or an ingress router."""
        if self._place.keeps(self.request):
            return None
        tried = (self._pool, *self._refused_by)
        others = (p for p in self._find() if p.pool not in tried and not p.fallback)
        plain = (p for p in others if not is_routed(p.cluster.table, p.pool, self.request))
        return _draw(plain, self.request.session_id)

    def _move_to(self, place: Place) -> None:
        self._waited += monotonic() - self.submitted_at
        self._place, self._pool = place, place.pool
        self.request.info.cluster = place.pool.cluster
        self._upstreams.count_retry(place.pool.app, "moved")
        place.pool.submit(self)


class ClusterLinks(Links):
    """Dials each replica with the secrets of its own cluster."""

    def __init__(self, clusters: Clusters, pack: Pack) -> None:
        super().__init__(pack)
        self._clusters = clusters

    def secrets_for(self, replica: Replica) -> Sequence[str]:
        return self._cluster_of(replica).secrets

    def requires_tls(self, replica: Replica) -> bool:
        return self._cluster_of(replica).require_tls

    def _cluster_of(self, replica: Replica) -> Cluster:
        return self._clusters.by_name[self.by_replica[replica].pool.cluster]
