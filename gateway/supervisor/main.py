"""`gateway run` and `gateway bridge`: own the ports, keep the children running, stop in order."""

import asyncio
import dataclasses
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Awaitable
from typing import Any

import click

import gateway.worker
from gateway.base import addresses
from gateway.base.errors import UserError
from gateway.base.rates import BUCKETS_SIZE
from gateway.base.request import Address
from gateway.config.settings import (
    SERVE_HOST_VARIABLE,
    TOKEN_VARIABLES,
    ClusterSettings,
    Settings,
    tokens_from_environment,
)
from gateway.control.messages import (
    FromChild,
    ServeAddresses,
    Started,
    Stop,
    WorkerBootstrap,
    sender,
)
from gateway.supervisor.children import STOP_SECONDS, BridgeProcess, ChildProcess
from gateway.supervisor.control_plane import ControlPlane
from gateway.wire.channel import Channel

logger = logging.getLogger(__name__)

_EVERY_INTERFACE = ("0.0.0.0", "::")
# After the drain timeout, a worker has this long to close what is left and exit.
_EXIT_SECONDS = 5.0


class Listeners:
    """Workers inherit the HTTP sockets. They bind the gRPC addresses themselves, and share them."""

    def __init__(self, settings: Settings) -> None:
        self.http = [addresses.listen(settings.host, settings.port, "--port")]
        self.grpc = [_probe(settings.host, settings.grpc_port, "--grpc-port")]
        # For a Serve file that names no host, Serve's variable counts unless --host overruled it.
        is_serves = settings.host == os.environ.get(SERVE_HOST_VARIABLE)
        self._default_host = settings.host if is_serves else "127.0.0.1"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach the HTTP ports."""
        return all(addresses.is_loopback(sock.getsockname()[0]) for sock in self.http)

    def describe_grpc(self) -> str:
        """For the banner. A Serve file can open gRPC to other machines while HTTP stays local."""
        return ", ".join(addresses.join(*address) for address in self.grpc)

    def add(self, wanted: ServeAddresses) -> None:
        """Also listen where a Serve file or `serve.start` says. Call this before workers start."""
        for protocol, address, add in (
            ("HTTP", wanted.http, self._add_http),
            ("gRPC", wanted.grpc, self._add_grpc),
        ):
            if address is None:
                continue
            address = (address[0] or self._default_host, address[1])
            try:
                if add(address):
                    place = addresses.join(*address)
                    logger.info("Also serving %s at %s, as Serve would.", protocol, place)
            except UserError as error:
                logger.warning("Not serving %s where Serve would: %s", protocol, error)

    def close(self) -> None:
        for sock in self.http:
            sock.close()

    def _add_http(self, address: Address) -> bool:
        ours = self.http[0].getsockname()[:2]
        if _covers(ours, address):
            return False
        if not _covers(address, ours):
            self.http.append(addresses.listen(*address, "http_options"))
            return True
        # The new address includes ours, so ours must be given up before the new one can be bound.
        self.http[0].close()
        try:
            self.http[0] = addresses.listen(*address, "http_options")
        except UserError:
            self.http[0] = addresses.listen(ours[0], ours[1], "--port")
            raise
        return True

    def _add_grpc(self, address: Address) -> bool:
        if _covers(self.grpc[0], address):
            return False
        address = _probe(*address, "grpc_options")
        self.grpc = [address] if _covers(address, self.grpc[0]) else [*self.grpc, address]
        return True


def _probe(host: str, port: int, option: str) -> Address:
    """Check that a port is free. Workers bind with SO_REUSEPORT, and so would not notice."""
    with addresses.listen(host, port, option) as sock:
        return sock.getsockname()[:2]  # type: ignore[no-any-return]


def _covers(wide: Address, narrow: Address) -> bool:
    """Whether a socket at `wide` already takes the connections to `narrow`."""
    host = socket.gethostbyname(narrow[0]) if narrow[0] == "localhost" else narrow[0]
    return wide[1] == narrow[1] and wide[0] in (host, *_EVERY_INTERFACE)


class WorkerProcess(ChildProcess):
    role = gateway.worker

    def __init__(
        self, number: int, control_plane: ControlPlane, bootstrap: WorkerBootstrap
    ) -> None:
        super().__init__(
            f"worker {number}", [*bootstrap.listeners, bootstrap.buckets], TOKEN_VARIABLES
        )
        self._environment.setdefault("GRPC_VERBOSITY", "ERROR")
        # Otherwise glibc returns each large body's pages to the kernel, and faults them in again.
        self._environment.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**20))
        self._environment.setdefault("MALLOC_TRIM_THRESHOLD_", str(16 * 2**20))
        self._number = number
        self._control_plane = control_plane
        self._bootstrap = bootstrap

    def bootstrap(self) -> WorkerBootstrap:
        return self._bootstrap

    def on_spawn(self, channel: Channel) -> None:
        self._control_plane.attach(self._number, sender(channel), self.kill)

    def on_message(self, message: FromChild) -> None:
        if isinstance(message, Started) and self._number == 0 and not self.restarts:
            logger.info("The HTTP engine is %s.", message.engine)
        self._control_plane.on_message(self._number, message)

    def on_exit(self) -> None:
        self._control_plane.detach(self._number)


class Signals:
    """The first SIGTERM or SIGINT starts an orderly stop, and the second cuts it short."""

    def __init__(self) -> None:
        self.first: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.second: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: int) -> None:
        if not self.first.done():
            self.first.set_result(number)
        elif not self.second.done():
            self.second.set_result(number)


async def _first_of(*jobs: Awaitable[Any]) -> None:
    """Wait until one of them ends, and raise what it raised. The others run on."""
    done, _ = await asyncio.wait(
        [asyncio.ensure_future(job) for job in jobs], return_when=asyncio.FIRST_COMPLETED
    )
    for job in done:
        job.result()


def _require_temporary_folder() -> None:
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        raise UserError(
            "There is no folder for temporary files; mount a writable /tmp, or set TMPDIR."
        ) from None


async def run_gateway(settings: Settings) -> None:
    _require_temporary_folder()
    await _Supervisor(settings).run()


class _Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._signals = Signals()
        self._listeners = listeners = Listeners(settings)
        self._admin = addresses.listen(settings.admin_host, settings.admin_port, "--admin-port")
        self._settings = dataclasses.replace(
            settings,
            port=_port(listeners.http[0]),
            grpc_port=listeners.grpc[0][1],
            admin_port=_port(self._admin),
        )
        # Loading the configuration may wait for a program that is writing it. That program may
        # send SIGHUP when it is done, which must not end us before the handler is set.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        self._plane = ControlPlane(self._settings)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._plane.config.reload)

    async def run(self) -> None:
        plane = self._plane
        await plane.admin.start(self._admin)
        controlling = asyncio.create_task(plane.run())
        try:
            if self._settings.cluster.deploy is not None:
                asking = asyncio.create_task(plane.serve_addresses())
                await _first_of(self._signals.first, controlling, asking)
                if not asking.done():
                    return
                self._listeners.add(asking.result())
            await self._run_workers(controlling)
        finally:
            controlling.cancel()
            self._signals.second.add_done_callback(lambda _: plane.kill_bridge())
            await asyncio.gather(controlling, return_exceptions=True)
            await plane.admin.stop()

    async def _run_workers(self, controlling: asyncio.Task[None]) -> None:
        """Runs until a signal has drained them, or the control plane has ended."""
        settings, plane = self._settings, self._plane
        with tempfile.TemporaryFile() as buckets:
            buckets.truncate(BUCKETS_SIZE)
            bootstrap = WorkerBootstrap(
                settings,
                listeners=[sock.fileno() for sock in self._listeners.http],
                buckets=buckets.fileno(),
                grpc_addresses=[addresses.join(*address) for address in self._listeners.grpc],
                tls=bool(plane.config.config.tls),
            )
            workers = [WorkerProcess(n, plane, bootstrap) for n in range(settings.workers)]
            plane.worker_restarts = lambda: sum(worker.restarts for worker in workers)
            working = [asyncio.create_task(worker.keep_running()) for worker in workers]
            announcing = asyncio.create_task(self._announce(workers))
            try:
                await _first_of(self._signals.first, controlling, *working)
                draining = asyncio.create_task(self._drain(workers))
                await _first_of(draining, self._signals.second)
                draining.cancel()
            finally:
                await asyncio.gather(*(worker.retire(0) for worker in workers))
                for task in (announcing, *working):
                    task.cancel()
                await asyncio.gather(*working, return_exceptions=True)

    async def _drain(self, workers: list[WorkerProcess]) -> None:
        settings, was_ready = self._settings, self._plane.servable.is_set()
        self._plane.drain()
        if self._signals.first.result() == signal.SIGTERM and was_ready:
            logger.info("Not ready any more; serving for another %g s.", settings.drain_delay)
            await asyncio.sleep(settings.drain_delay)
        logger.info("Stopping; open requests have %g s.", settings.drain_timeout)
        self._listeners.close()
        self._plane.broadcast(Stop())
        await asyncio.gather(*(w.retire(settings.drain_timeout + _EXIT_SECONDS) for w in workers))

    async def _announce(self, workers: list[WorkerProcess]) -> None:
        for worker in workers:
            await worker.started.wait()
        await self._plane.servable.wait()
        settings, table = self._settings, self._plane.clusters.table
        host = "127.0.0.1" if settings.host in _EVERY_INTERFACE else settings.host
        scheme = "https" if self._plane.config.config.tls else "http"
        route = min((table.apps[name].route for name in table.servable_apps()), default="/-/routes")
        is_local = self._listeners.is_local
        reach = "  (this machine only; --host 0.0.0.0 lets others in)" if is_local else ""
        click.echo(
            f"HTTP    {scheme}://{addresses.join(settings.host, settings.port)}{reach}\n"
            f"gRPC    {self._listeners.describe_grpc()}\n"
            f"Status  http://{addresses.join(settings.admin_host, settings.admin_port)}\n"
            f"Try     curl {scheme}://{addresses.join(host, settings.port)}{route}",
            err=True,
        )


async def run_bridge(host: str, port: int, settings: ClusterSettings) -> None:
    _require_temporary_folder()
    tokens = tokens_from_environment()
    if not tokens and not addresses.is_loopback(host):
        raise UserError(
            f"A bridge on {host} needs a secret; set GATEWAY_TOKEN here and on gateways."
        )
    signals = Signals()
    with addresses.listen(host, port, "--port") as sock:
        bridge = BridgeProcess(sock, settings, tokens)
        running = asyncio.create_task(bridge.keep_running())
        announcing = asyncio.create_task(_announce_bridge(bridge, host, _port(sock)))
        try:
            await _first_of(signals.first, running)
        finally:
            signals.second.add_done_callback(lambda _: bridge.kill())
            await bridge.retire(STOP_SECONDS, terminate=True)
            running.cancel()
            announcing.cancel()


async def _announce_bridge(bridge: BridgeProcess, host: str, port: int) -> None:
    await bridge.started.wait()
    logger.info("Listening for gateways on %s.", addresses.join(host, port))


def _port(sock: socket.socket) -> int:
    return int(sock.getsockname()[1])
