"""Starts the servers that are compared, and measures one load on one of them."""

import hashlib
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import psutil

from loadtest.harness import usage
from loadtest.harness.apps import start_serve
from loadtest.harness.clients import Address, Load, MeasurementError, Sample, TooFewAnswers
from tests.support.cluster import Cluster, free_port
from tests.support.gateways import Bridge, Gateway, status_of
from tests.support.haproxy import HaproxyMode
from tests.support.process import ROOT, Process

LABELS = {
    "gateway": "Gateway",
    "uvloop": "Gateway, uvloop",
    "keys": "Gateway, keys and limits",
    "gateway-tuned": "Gateway, HAProxy-mode cluster",
    "stock": "Stock proxy",
    "haproxy": "HAProxy mode",
    "uvicorn": "Bare uvicorn",
}
# Or the controller would replace a proxy that is only slow, on a machine that is kept busy.
_PATIENCE = {f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S": "60" for check in ("READY", "HEALTH")}
_UVICORN_ARGUMENTS = {
    "plain": ["loadtest.harness.handlers:plain", "--no-access-log", "--lifespan=off"],
    "fastapi": ["loadtest.harness.handlers:api", "--no-access-log"],
    "defaults": ["loadtest.harness.handlers:api"],
}


@dataclass
class Contender:
    address: Address
    processes: Callable[[], list[psutil.Process]]
    haproxy: HaproxyMode | None = None
    engine: str | None = None

    def warm_up(self, load: Load) -> None:
        with suppress(TooFewAnswers):
            load.run(self.address, 2)
        usage.settle(self.processes())

    def measure(self, load: Load, seconds: int) -> Sample:
        """Takes longer if the server is too slow to show a rate in that time."""
        for factor in (1, 3):
            with suppress(TooFewAnswers):
                return self._measure(load, factor * seconds)
            usage.settle(self.processes())
        return self._measure(load, 9 * seconds)

    def _measure(self, load: Load, seconds: int) -> Sample:
        processes = self.processes()
        before = self.haproxy.sessions() if self.haproxy else (0, 0)
        meter = usage.CpuMeter(processes)
        sample = load.run(self.address, seconds)
        cores = meter.cores()
        usage.settle(processes)
        if self.haproxy:
            after = self.haproxy.sessions()
            direct, fallback = after[0] - before[0], after[1] - before[1]
            if fallback or direct < sample.answers:
                raise MeasurementError(
                    f"Of {sample.answers} requests, HAProxy sent {direct} to replicas and "
                    f"{fallback} to Serve's fallback proxy, so this is not its fast path."
                )
        return replace(sample, cpu_us={role: 1e6 * n / sample.rate for role, n in cores.items()})


class Arena:
    """Starts what each contender needs, once. Gateways and the stock proxy share their replicas."""

    def __init__(
        self,
        stack: ExitStack,
        builders: Mapping[str, Callable[[], Any]],
        app_dirs: Sequence[Path] = (),
        stock_proxy: bool = True,
        code: Mapping[str, Any] | None = None,
    ) -> None:
        """`code`, from `releases.unpack`, replaces the working tree's gateway and bridge."""
        self._code = code or {}
        self._stack = stack
        self._builders = builders
        self._env = {
            "PYTHONPATH": os.pathsep.join(map(str, [*app_dirs, ROOT])),
            "RAY_worker_niceness": "15",  # This is Ray's default, which test clusters change.
        }
        self._stock_proxy = stock_proxy

    def start(self, name: str) -> Contender:
        click.echo(f"Starting: {LABELS[name]}", err=True)
        starters: dict[str, Callable[[], Contender]] = {
            "gateway": self.gateway,
            "uvloop": lambda: self.gateway("--engine", "uvloop"),
            "keys": self._gateway_with_keys,
            "gateway-tuned": self._gateway_in_haproxy_mode,
            "stock": lambda: self._serve_proxy(self.cluster),
            "haproxy": self._haproxy,
            "uvicorn": lambda: self.uvicorn(self._builders.keys() & _UVICORN_ARGUMENTS),
        }
        return starters[name]()

    @cached_property
    def cluster(self) -> Cluster:
        return self._start_cluster({}, "HeadOnly" if self._stock_proxy else "Disabled")

    @cached_property
    def bridge(self) -> Bridge:
        return self._stack.enter_context(Bridge(self.cluster, **self._code))

    def gateway(self, *arguments: object, config: dict[str, Any] | None = None) -> Contender:
        return self._gateway_on(self.cluster, self.bridge, *arguments, config=config)

    def _gateway_on(
        self,
        cluster: Cluster,
        bridge: Bridge,
        *arguments: object,
        config: dict[str, Any] | None = None,
    ) -> Contender:
        gateway = Gateway(cluster.home, *arguments, bridges=[bridge], config=config, **self._code)
        self._stack.enter_context(gateway).wait_until_ready()

        def processes() -> list[psutil.Process]:
            # Serve's proxy is another contender.
            ray = [p for p in usage.tree(cluster.head.pid) if usage.role(p) != "front"]
            return [*usage.tree(gateway.pid), *usage.tree(bridge.pid), *ray]

        engine = gateway.log.partition("The HTTP engine is ")[2].partition(",")[0]
        return Contender(self._address(gateway.url, gateway.grpc), processes, engine=engine)

    def uvicorn(self, apps: Collection[str]) -> Contender:
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        urls, servers = {}, []
        for app in apps:
            port = free_port()
            command = [sys.executable, "-m", "uvicorn", f"--port={port}", *_UVICORN_ARGUMENTS[app]]
            server = self._stack.enter_context(Process(command, folder / f"{app}.log"))
            url = urls[app] = f"http://127.0.0.1:{port}"
            server.wait_for(lambda url=url: status_of(url))
            servers.append(psutil.Process(server.pid))
        return Contender(Address(urls), lambda: servers)

    def _gateway_with_keys(self) -> Contender:
        keys = [secrets.token_hex(16) for _ in range(100)]
        entries = [
            {
                "name": f"team-{number}",
                "sha256": hashlib.sha256(key.encode()).hexdigest(),
                # Counted for every request, but never reached.
                "requests_per_second": 1_000_000,
                "burst": 1_000_000,
            }
            for number, key in enumerate(keys)
        ]
        contender = self.gateway(config={"keys": entries})
        if any(status_of(url) != 401 for url in contender.address.urls.values()):
            raise MeasurementError("The gateway with keys does not ask for one.")
        headers = (f"authorization: Bearer {keys[-1]}",)
        return replace(contender, address=replace(contender.address, headers=headers))

    @cached_property
    def _haproxy_mode(self) -> HaproxyMode:
        return HaproxyMode(self._stack)

    @cached_property
    def haproxy_cluster(self) -> Cluster:
        # Its handle calls use gRPC, and by default fail with a value over 4 MiB.
        limit = {"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(64 * 2**20)}
        return self._start_cluster(self._haproxy_mode.env | limit, "HeadOnly")

    def _haproxy(self) -> Contender:
        return replace(self._serve_proxy(self.haproxy_cluster), haproxy=self._haproxy_mode)

    def _gateway_in_haproxy_mode(self) -> Contender:
        cluster = self.haproxy_cluster
        return self._gateway_on(cluster, self._stack.enter_context(Bridge(cluster, **self._code)))

    def _serve_proxy(self, cluster: Cluster) -> Contender:
        address = self._address(cluster.proxy_url, cluster.proxy_grpc)
        return Contender(address, lambda: usage.tree(cluster.head.pid))

    def _start_cluster(self, env: dict[str, str], proxy_location: str) -> Cluster:
        cluster = self._stack.enter_context(Cluster(self._env | _PATIENCE | env))
        cluster.call(start_serve, proxy_location, cluster.proxy_port, cluster.proxy_grpc_port)
        cluster.deploy(**self._builders)
        return cluster

    def _address(self, url: str, grpc: str) -> Address:
        return Address({app: f"{url}/{app}" for app in self._builders}, grpc)
