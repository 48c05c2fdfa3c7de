"""Measures the memory of a worker and a replica under strain, and the CPU of an idle gateway."""

import http.client
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import click
import psutil

from loadtest import apps, clients, handlers, hoards, mix, report, usage
from loadtest.clients import Address, Http, MeasurementError
from loadtest.contenders import Arena
from loadtest.report import Figure
from tests.apps.probe import probe
from tests.support.gateways import Bridge, Gateway

MB, GB = 10**6, 10**9
_IDLE_SECONDS, _STALL_SECONDS = 15, 5
# What counts as flat. A leak of 25 bytes a request, or 1 KB a stream, would exceed it.
_FLAT_MB = 5
_HOARDED_APPS = {app: mix.BUILDERS[app] for app in ("target", "probe", "llm")}
_HOARDED_APPS["full"] = probe(max_ongoing_requests=1)


class Subject:
    """A new gateway that has served one request, and the replica behind it."""

    def __init__(self, gateway: Gateway, bridge: Bridge, replica: psutil.Process) -> None:
        self.gateway, self.bridge = gateway, bridge
        self.processes = {"worker": gateway.workers()[0], "replica": replica}
        self.ask_once().close()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.gateway.host, self.gateway.port, timeout=60)

    def ask_once(self) -> http.client.HTTPConnection:
        connection = self.connect()
        connection.request("GET", "/plain/noop")
        _expect(connection.getresponse().read(), b"ok")
        return connection

    def megabytes(self) -> dict[str, float]:
        return {name: process.memory_info().rss / MB for name, process in self.processes.items()}

    def growth(self, what: str, work: Callable[[], object], under: float) -> list[Figure]:
        """The most that each process holds during `work`, beyond what it held before."""
        before = self.megabytes()
        peak, done = dict(before), threading.Event()
        with ThreadPoolExecutor(1) as threads:
            job = threads.submit(work)
            job.add_done_callback(lambda _: done.set())
            while not done.wait(0.02):
                peak = {name: max(peak[name], now) for name, now in self.megabytes().items()}
            job.result()
        return [
            Figure(f"{what}: {name}", peak[name] - before[name], "MB more", under) for name in peak
        ]


def _expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise MeasurementError(f"Expected {wanted!r}, but got {got!r}.")


def idle(subject: Subject) -> Iterator[Figure]:
    time.sleep(2)
    parts = {"gateway": usage.tree(subject.gateway.pid), "bridge": usage.tree(subject.bridge.pid)}
    meters = {name: usage.CpuMeter(processes) for name, processes in parts.items()}
    time.sleep(_IDLE_SECONDS)
    percent = {name: 100 * sum(meter.cores().values()) for name, meter in meters.items()}
    held = {name: sum(p.memory_info().rss for p in parts[name]) / MB for name in parts}
    yield Figure("Idle worker", subject.megabytes()["worker"], "MB", 100)
    yield Figure("Idle gateway (supervisor and worker)", held["gateway"], "MB")
    yield Figure("Idle gateway (supervisor and worker)", percent["gateway"], "% of a core", 1)
    yield Figure("Idle bridge", held["bridge"], "MB")
    yield Figure("Idle bridge", percent["bridge"], "% of a core")


def connections(subject: Subject) -> Iterator[Figure]:
    before = subject.megabytes()["worker"]
    with ExitStack() as stack, ThreadPoolExecutor(16) as threads:
        for connection in threads.map(lambda _: subject.ask_once(), range(10_000)):
            stack.callback(connection.close)
        grown = subject.megabytes()["worker"] - before
        if subject.processes["worker"].num_fds() < 10_000:
            raise MeasurementError("The worker did not keep all the connections open.")
    yield Figure("10,000 idle connections: worker", grown, "MB more", 100)


def upload(subject: Subject) -> list[Figure]:
    def send() -> None:
        pieces = (b"x" * MB for _ in range(GB // MB))
        with closing(subject.connect()) as connection:
            connection.request("POST", "/plain/slow-upload", pieces, {"content-length": str(GB)})
            _expect(connection.getresponse().read(), b"%d" % GB)

    return subject.growth("1 GB upload to a slow handler", send, 32)


def download(subject: Subject) -> list[Figure]:
    def stall_then_read() -> None:
        with closing(subject.connect()) as connection:
            connection.request("GET", "/plain/download")
            response = connection.getresponse()
            time.sleep(_STALL_SECONDS)
            _expect(sum(map(len, iter(lambda: response.read(MB), b""))), handlers.DOWNLOAD_BYTES)

    return subject.growth("1 GB stream to a stalled reader", stall_then_read, 32)


def requests(subject: Subject) -> list[Figure]:
    def send(count: int) -> None:
        address = Address({"plain": f"{subject.gateway.url}/plain"})
        while count > 0:
            sample = Http("plain", "/noop", 64, b"ok").run(address, 3)
            _expect(sample.failed, 0)
            count -= sample.answers

    send(20_000)
    return subject.growth("200,000 requests", lambda: send(200_000), _FLAT_MB)


def aborts(subject: Subject) -> list[Figure]:
    def abort_one(_: int) -> None:
        with socket.create_connection((subject.gateway.host, subject.gateway.port), 60) as sock:
            sock.sendall(b"GET /plain/tokens HTTP/1.1\r\nhost: loadtest\r\n\r\n")
            seen = b""
            while b"data:" not in seen and (piece := sock.recv(4096)):
                seen += piece
            _expect(seen[:12], b"HTTP/1.1 200")

    def abort(count: int) -> None:
        with ThreadPoolExecutor(32) as threads:
            list(threads.map(abort_one, range(count)))

    abort(1000)
    return subject.growth("5,000 aborted streams", lambda: abort(5000), _FLAT_MB)


def _hoarding(hoard: Callable[[Gateway, ExitStack], None], subject: Subject) -> list[Figure]:
    def hold_and_serve() -> None:
        with ExitStack() as stack:
            hoard(subject.gateway, stack)
            time.sleep(_STALL_SECONDS)
            subject.ask_once().close()

    del subject.processes["replica"]  # Other applications' replicas serve these.
    return subject.growth(str(hoard.__doc__), hold_and_serve, hoards.HOARDS[hoard])


_PLAIN = {case.__name__: case for case in (idle, connections, upload, download, requests, aborts)}
_CASES = _PLAIN | {hoard.__name__: partial(_hoarding, hoard) for hoard in hoards.HOARDS}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--engine", default="auto")
@click.option(
    "--case", "cases", type=click.Choice(list(_CASES)), multiple=True, default=list(_CASES)
)
def main(engine: str, cases: tuple[str, ...]) -> None:
    clients.require("wrk")
    usage.allow_many_connections()
    figures: list[Figure] = []
    with ExitStack() as stack:
        arena = Arena(stack, {"plain": apps.plain}, stock_proxy=False)
        replica = psutil.Process(arena.cluster.replicas("plain")[0]["pid"])
        config = None
        for name in sorted(cases, key=lambda name: name not in _PLAIN):
            if name not in _PLAIN:
                if config is None:
                    arena.cluster.deploy(**_HOARDED_APPS)
                # No stall ends early, or a slow machine would measure less than a fast one.
                limits = {"stall_timeout": "10m", **hoards.LIMITS.get(name, {})}
                config = {"models": mix.MODELS, "limits": limits}
            # A new worker each time, or memory that one case freed would hide what the next takes.
            home, bridges = arena.cluster.home, [arena.bridge]
            with Gateway(home, "--engine", engine, bridges=bridges, config=config) as gateway:
                gateway.wait_until_ready().wait_for_apps(_HOARDED_APPS if config else ())
                subject = Subject(gateway, arena.bridge, replica)
                figures += [figure.shown() for figure in _CASES[name](subject)]
    report.publish_figures(f"memory-{engine}", figures, f"Engine: {engine}.")


if __name__ == "__main__":
    main()
