"""A worker's copy of the cluster: applications, deployments and replicas.

The bridge sends changes as (kind, key, record), where a record of None deletes. A change costs
the same whatever the size of the table. docs/architecture.md lists the records' fields.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from gateway.proxy.templates import Templates
from gateway.routing.context import RoutingContext
from gateway.routing.pool import Pool

Record = Mapping[str, Any]
Change = tuple[str, Any, Record | None]


class App:
    __slots__ = ("name", "pool", "prefix", "record", "route", "templates")

    def __init__(self, name: str, record: Record, pool: Pool) -> None:
        self.name = name
        self.record = record
        self.pool = pool
        self.route: str = record["route"]
        self.prefix = self.route.rstrip("/")
        patterns = record.get("patterns")
        self.templates = Templates(patterns) if patterns else None


class Table:
    def __init__(self, site: RoutingContext) -> None:
        self.site = site
        self.options: Record = {}  # empty until a bridge has been heard
        self.apps: dict[str, App] = {}
        self.pools: dict[tuple[str, str], Pool] = {}
        self._by_prefix: dict[str, App] = {}
        self._depths = Counter[int]()
        self._deepest = 0
        self._pool_of: dict[str, Pool] = {}
        self._waiting_pools: set[Pool] = set()

    def match(self, path: str) -> App | None:
        """The application with the longest prefix that ends on a segment boundary."""
        if not path.startswith("/"):
            return None
        # Cut first, so that a path of many slashes costs no more than a short one.
        segments = path.split("/", self._deepest + 1)
        if len(segments) > self._deepest + 1:
            path = path[: -len(segments[-1]) - 1]
        while (app := self._by_prefix.get(path)) is None and path:
            path = path[: path.rfind("/")]
        return app

    def pool(self, app: str, deployment: str) -> Pool:
        pool = self.pools.get((app, deployment))
        if pool is None:
            pool = Pool(app, deployment, self.site, self._waiting_pools)
            self.pools[app, deployment] = pool
        return pool

    def waiting_pools(self) -> list[Pool]:
        self._waiting_pools -= {pool for pool in self._waiting_pools if not pool.queue.size}
        return list(self._waiting_pools)

    def apply(self, changes: Iterable[Change]) -> None:
        """Kinds that a later release may add are skipped."""
        for kind, key, record in changes:
            if kind == "replica":
                self._put_replica(key, record)
            elif kind == "deployment":
                self.pool(*key).update(record)
                if record is None:
                    del self.pools[key]
            elif kind == "app":
                self._put_app(key, record)
            elif kind == "options":
                self.options = record or {}

    def _put_replica(self, replica_id: str, record: Record | None) -> None:
        if record is not None:
            pool = self._pool_of[replica_id] = self.pool(*record["deployment"])
            pool.put_replica(replica_id, record)
        elif replica_id in self._pool_of:
            self._pool_of.pop(replica_id).drop_replica(replica_id)

    def _put_app(self, name: str, record: Record | None) -> None:
        if old := self.apps.pop(name, None):
            self._depths[old.prefix.count("/")] -= 1
            # Another application may have taken the prefix already.
            if self._by_prefix.get(old.prefix) is old:
                del self._by_prefix[old.prefix]
        if record is not None:
            app = App(name, record, self.pool(name, record["ingress"]))
            self.apps[name] = self._by_prefix[app.prefix] = app
            self._depths[app.prefix.count("/")] += 1
        self._deepest = max(+self._depths, default=0)
