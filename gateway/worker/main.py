"""A worker's process: the data plane, with HTTP and gRPC listeners. It never imports Ray."""

import asyncio
import gc
import os
import socket

import uvloop

from gateway.base.certificates import Certificate
from gateway.base.errors import UserError
from gateway.base.rates import Buckets
from gateway.control import messages as control
from gateway.control.parent import Parent, read_parent
from gateway.transport import engines
from gateway.transport.grpc.server import GrpcServer
from gateway.transport.server import HttpServer
from gateway.wire.channel import Channel
from gateway.worker.data_plane import DataPlane


class Worker(DataPlane):
    def __init__(self, bootstrap: control.WorkerBootstrap, channel: Channel) -> None:
        settings = bootstrap.settings
        super().__init__(settings, Buckets(bootstrap.buckets), control.sender(channel))
        engine, self._engine_note = engines.create(settings.engine, bootstrap.tls)
        self._http = [
            HttpServer(
                socket.socket(fileno=descriptor),
                engine,
                self.handle,
                self.buffers,
                self.recorder.refused,
                self.recorder.open_requests,
            )
            for descriptor in bootstrap.listeners
        ]
        self._grpc = {
            address: GrpcServer(self.handle, self.directory, self.buffers)
            for address in bootstrap.grpc_addresses
        }
        self._certificate: Certificate | None = None
        self._may_serve = asyncio.Event()
        self._must_stop = asyncio.Event()
        # Without its supervisor, a worker has nobody to stop it.
        channel.start(control.Reader(control.ToWorker, self.on_message), lambda: os._exit(1))

    async def run(self) -> None:
        await self._may_serve.wait()
        for address, grpc in self._grpc.items():
            await grpc.start(address)
        for http in self._http:
            http.start()
        # What exists now lives for good, so the collector need not visit it again.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)
        warnings = [grpc.warning for grpc in self._grpc.values() if grpc.warning]
        self._send(control.Started(engine=self._engine_note, warnings=warnings[:1]))
        await self._must_stop.wait()
        timeout = self._settings.drain_timeout
        await asyncio.gather(
            *(http.stop(timeout) for http in self._http),
            *(grpc.stop(timeout) for grpc in self._grpc.values()),
        )
        await self.close()

    def on_message(self, message: control.ToWorker) -> None:
        super().on_message(message)
        match message:
            case control.CertificateUpdate():
                self._certificate = message.certificate
                self.settings_changed()
            case control.StartServing():
                self._may_serve.set()
            case control.Drain():
                for http in self._http:
                    http.draining = True
            case control.Stop():
                self._must_stop.set()

    def connections(self) -> int:
        return sum(len(http.connections) for http in self._http)

    def settings_changed(self) -> None:
        options = self.table.options
        for http in self._http:
            http.keep_alive = self.config.limits.keep_alive or options.keep_alive
        for grpc in self._grpc.values() if self.table.populated else ():
            grpc.set_services(options.grpc, options.reflection)
        self._use_certificate()
        super().settings_changed()

    def _use_certificate(self) -> None:
        tls, certificate = self.config.tls, self._certificate
        wants_https = bool(tls or (tls is None and self.table.options.tls_files))
        self.policies.refuses_plaintext = wants_https and certificate is None
        context = certificate.server_context() if wants_https and certificate else None
        for http in self._http:
            http.use_tls(context)
        if tls and certificate:
            for grpc in self._grpc.values():
                grpc.set_certificates(certificate)


async def _run(parent: Parent[control.WorkerBootstrap]) -> None:
    channel = await parent.connect()
    await Worker(parent.bootstrap, channel).run()
    channel.flush()


def main() -> None:
    parent = read_parent(f"worker {os.getpid()}", control.WorkerBootstrap)
    try:
        uvloop.run(_run(parent))
    except UserError as error:
        parent.give_up(error)
