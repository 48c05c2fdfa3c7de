"""A worker's copy of the table. A change costs the same whatever the table's size."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, Request
from gateway.control.records import (
    APP,
    DEPLOYMENT,
    OPTIONS,
    REPLICA,
    AppRecord,
    Change,
    ClusterOptions,
    DeploymentKey,
    DeploymentRecord,
    ReplicaRecord,
)
from gateway.routing.pool import Pool, PoolConfig
from gateway.routing.replica import Endpoint, RoutingContext

# The gateway answers these itself, as Serve's proxy does.
OWN_PATHS = ("/-/healthz", "/-/routes")
NO_TABLE = "Route table is not populated yet."
_PARAMETER = re.compile(r"\{\w+(?::(\w+))?\}")
_CONVERTERS = {"path": ".*", "int": "[0-9]+", "float": r"[0-9]+(?:\.[0-9]+)?"}


class Templates:
    """An ingress's routes, such as /items/{id}. Metrics use them as labels, in place of paths."""

    def __init__(self, patterns: Iterable[tuple[Sequence[str] | None, str]]) -> None:
        self._fixed: set[str] = set()
        self._variable: list[tuple[re.Pattern[str], Sequence[str] | None, str]] = []
        for methods, template in patterns:
            if _PARAMETER.search(template):
                self._variable.append((_compile(template), methods, template))
            else:
                self._fixed.add(template)

    def match(self, method: str, path: str) -> str | None:
        """`path` is what follows the application's prefix."""
        if path in self._fixed:
            return path
        other_method = None
        for pattern, methods, template in self._variable:
            if pattern.fullmatch(path):
                if methods is None or method in methods:
                    return template
                other_method = other_method or template
        return other_method


def _compile(template: str) -> re.Pattern[str]:
    # Literal text and converter names alternate.
    parts = _PARAMETER.split(template)
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = (_CONVERTERS.get(name, "[^/]+") for name in parts[1::2])
    return re.compile("".join(parts))


class AppEntry:
    """One application in the table."""

    __slots__ = ("name", "pool", "prefix", "record", "route", "templates")

    def __init__(self, name: str, record: AppRecord, pool: Pool) -> None:
        self.name = name
        self.record = record
        self.pool = pool  # of its ingress
        self.route = record.route
        self.prefix = self.route.rstrip("/")
        self.templates = Templates(record.patterns) if record.patterns else None


class Table:
    def __init__(self, context: RoutingContext, cluster: str = "") -> None:
        self.context = context
        self.cluster = cluster
        # If this table is the union of named clusters, it has no replicas, and these tables do.
        self.members: Sequence[Table] = ()
        self.populated = False  # whether a bridge has sent its table
        self.options = ClusterOptions()
        self.apps: dict[str, AppEntry] = {}
        self.deployments: dict[DeploymentKey, DeploymentRecord] = {}
        self.pools: dict[DeploymentKey, Pool] = {}
        self._by_prefix: dict[str, AppEntry] = {}
        self._prefix_lengths = Counter[int]()
        self._longest_prefix = 0
        self._pool_of: dict[str, Pool] = {}
        self._waiting_pools: set[Pool] = set()

    def match(self, path: str) -> AppEntry | None:
        """The application with the longest prefix that ends on a segment boundary."""
        if not path or path[0] != "/":
            return None
        # Cut first, so that a path of many slashes costs no more than a short one.
        if len(path) > self._longest_prefix:
            path = path[: self._longest_prefix + 1].rpartition("/")[0]
        while (app := self._by_prefix.get(path)) is None and path:
            path = path.rpartition("/")[0]
        return app

    def apps_with(self, grpc_method: str) -> list[str]:
        """If none is known to have the method, those whose methods no replica has reported yet."""
        methods = {name: app.record.grpc_methods for name, app in self.apps.items()}
        known = [name for name, paths in methods.items() if grpc_method in (paths or ())]
        return known or [name for name, paths in methods.items() if paths is None]

    def not_found(self, request: Request) -> Failure:
        """What Serve's proxy says to a request that matches no application."""
        if not self.populated:
            return Failure(Reason.UNAVAILABLE, NO_TABLE, retry_after=1)
        hint = "Ping /ray.serve.RayServeAPIService/ListApplications for available applications."
        if request.protocol != GRPC:
            problem = f"Path '{self.options.root_path}{request.path}' not found."
            hint = "Ping http://.../-/routes for available routes."
        elif request.grpc_app:
            problem = f"Application '{request.grpc_app[:256]}' not found."
        else:
            problem = "Application metadata not set."
            is_known = self.apps_with(request.method)
            count = "More than one application may have" if is_known else "No application has"
            hint += f" {count} the method {request.method[:256]}."
        return Failure(Reason.NOT_FOUND, f"{problem} {hint}")

    def pool(self, app: str, deployment: str) -> Pool:
        pool = self.pools.get((app, deployment))
        if pool is None:
            pool = Pool(app, deployment, self.context, self._waiting_pools, self.cluster)
            self.pools[app, deployment] = pool
        return pool

    def pools_in_clusters(self, key: DeploymentKey) -> list[Pool]:
        """The pools that hold a deployment's replicas: one for each cluster that has it."""
        return [table.pools[key] for table in self.members or (self,) if key in table.pools]

    def ingress_pools(self, app: str) -> list[Pool]:
        """The same for an application's ingress, whose name may differ between clusters."""
        return [table.apps[app].pool for table in self.members or (self,) if app in table.apps]

    def waiting_pools(self) -> list[Pool]:
        self._waiting_pools -= {pool for pool in self._waiting_pools if not pool.queue.size}
        return list(self._waiting_pools)

    def apply(self, changes: Iterable[Change]) -> None:
        for kind, key, record in changes:
            if kind == REPLICA:
                self._put_replica(key, record)
            elif kind == DEPLOYMENT:
                self._put_deployment(key, record)
            elif kind == APP:
                self._put_app(key, record)
            elif kind == OPTIONS:
                self.options, self.populated = record or ClusterOptions(), record is not None

    def _put_deployment(self, key: DeploymentKey, record: DeploymentRecord | None) -> None:
        pool = self.pool(*key)
        if record is None:
            pool.configure(PoolConfig(available=False))
            del self.pools[key]
            self.deployments.pop(key, None)
        else:
            self.deployments[key] = record
            config = PoolConfig(
                record.available, record.max_queued, record.balance, *record.refusal, record.ring
            )
            pool.configure(config)

    def _put_replica(self, replica_id: str, record: ReplicaRecord | None) -> None:
        if record is not None:
            pool = self._pool_of[replica_id] = self.pool(*record.deployment)
            endpoint = Endpoint(
                record.host, record.port, record.capacity, record.node, record.zone, record.models
            )
            pool.put_replica(replica_id, endpoint)
        elif replica_id in self._pool_of:
            self._pool_of.pop(replica_id).drop_replica(replica_id)

    def _put_app(self, name: str, record: AppRecord | None) -> None:
        if old := self.apps.pop(name, None):
            self._prefix_lengths[len(old.prefix)] -= 1
            # Another application may have taken the prefix already.
            if self._by_prefix.get(old.prefix) is old:
                del self._by_prefix[old.prefix]
        if record is not None:
            app = AppEntry(name, record, self.pool(name, record.ingress))
            self.apps[name] = self._by_prefix[app.prefix] = app
            self._prefix_lengths[len(app.prefix)] += 1
        self._longest_prefix = max(+self._prefix_lengths, default=0)
