"""A worker's real data plane, with no cluster behind it."""

import asyncio
import functools

from gateway.base.rates import Buckets
from gateway.base.request import HTTP, Request
from gateway.config.settings import Settings
from gateway.control import codec
from gateway.control.child_messages import ConfigUpdate, TableUpdate, ToWorker
from gateway.control.records import AppRecord, ClusterOptions, DeploymentRecord
from gateway.control.snapshot import Snapshot
from gateway.worker.data_plane import DataPlane


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 60))

    return run


class Client:
    """A `Downstream` that keeps what it is given, and allows no call after the end."""

    def __init__(self):
        self.status = self.failure = self.stream = self.request = None
        self.headers, self.body = {}, b""
        self.paused = False
        self.ended = asyncio.Event()

    def on_response_head(self, status, headers, data, end_stream):
        assert self.status is None
        self.status, self.headers = status, dict(headers)
        self.on_response_body(data, end_stream)

    def on_response_body(self, data, end_stream):
        assert self.status and not self.ended.is_set()
        self.body += data
        if end_stream:
            self.ended.set()

    def on_failure(self, failure):
        assert not self.ended.is_set()
        self.failure = failure
        self.ended.set()

    def is_writable(self):
        return True

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False


class Plane(DataPlane):
    """Each application is at /NAME, and has one deployment, `Model`, with no replica."""

    def __init__(self, config=None, apps=("app",), send=None, **settings):
        self.reports = []
        super().__init__(Settings(**settings), Buckets(), send or self.reports.append)
        config = config or {}
        places = {key["name"]: n for n, key in enumerate(config.get("keys", ()))}
        table = Snapshot(
            ClusterOptions(),
            deployments={(app, "Model"): DeploymentRecord() for app in apps},
            apps={app: AppRecord(f"/{app}", "Model") for app in apps},
        )
        self.tell(ConfigUpdate(config, places))
        self.change(table.changes_since())
        self.pool = self.table.pool(apps[0], "Model")

    def tell(self, message):
        codec.Reader(ToWorker, self.on_message)(codec.encode(message))

    def change(self, changes):
        self.tell(TableUpdate(changes, True, ["secret"], False, False, True))

    def open(self, path="/app", method="GET", headers=(), protocol=HTTP, client=None):
        client = client or Client()
        address = ("127.0.0.1", 1)
        client.request = Request(
            protocol, method, path.encode(), b"", list(headers), "1.1", "http", address, None
        )
        client.stream = self.handle(client.request, client)
        return client
