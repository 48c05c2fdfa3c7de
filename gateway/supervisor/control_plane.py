"""One gateway's control plane: passes the table and the configuration down, and load up."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gateway.base import addresses
from gateway.base.certificates import Certificate
from gateway.base.errors import UserError
from gateway.config import files
from gateway.config.load import to_plain
from gateway.config.schema import Config
from gateway.config.settings import ClusterSettings, Settings, tokens_from_environment
from gateway.config.watch import ConfigWatch
from gateway.control import messages as control
from gateway.control.records import OPTIONS, REPLICA, Change, ClusterOptions, Snapshot
from gateway.control.shares import DemandMeter
from gateway.filters.access import PLAINTEXT_REFUSED
from gateway.proxy.router import fallback_reason
from gateway.supervisor import config_warnings
from gateway.supervisor.admin.server import Admin
from gateway.supervisor.admin.status import Overview
from gateway.supervisor.bridge_client import BridgeClient
from gateway.supervisor.children import STOP_SECONDS, BridgeProcess
from gateway.supervisor.clusters import Clusters, union
from gateway.supervisor.providers import Providers

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 0.5
_STATE_SECONDS = 1.0
# A worker reports twice a second. Its silence is counted in checks, one a second, and not by the
# clock. Otherwise a stall of the supervisor would make every worker look stuck.
_CHECKS_UNTIL_STUCK = 5
_CHECKS_UNTIL_REPLACED = 15
_CHECKS_TO_START = 120
_REVIEW_SECONDS = 60.0


class CertificateStore:
    """Keeps the last certificate that loaded, whatever has become of its files since."""

    def __init__(self) -> None:
        self.current: Certificate | None = None
        self.problem: str | None = None  # why the files on disk are not the ones in use

    def reload(self, config: Config, options: ClusterOptions | None) -> None:
        """The configuration's own files come first, and then those of Serve's HTTPS."""
        try:
            if tls := config.tls:
                self.current = _read_certificate(tls.cert, tls.key, tls.client_ca)
            elif tls is None and options and options.tls_files:
                self.current = _read_certificate(*options.tls_files)
            else:
                self.current = None
        except (OSError, ValueError) as error:
            problem = (
                f"Keeping the old certificate and client_ca: tls needs a PEM certificate and its "
                f"key ({error})."
                if self.current
                else f"{PLAINTEXT_REFUSED.message} ({error})"
            )
            if problem != self.problem:
                logger.error("%s", problem)
            self.problem = problem
        else:
            self.problem = None


def _read_certificate(cert: str, key: str, client_ca: str | None = None) -> Certificate:
    # Half of a chain, or of a bundle of authorities, would load without an error.
    authorities = files.read_whole(client_ca) if client_ca else None
    certificate = Certificate(files.read_whole(cert), files.read_whole(key), authorities)
    certificate.server_context()
    return certificate


@dataclasses.dataclass
class _Worker:
    send: Callable[[control.ToWorker], None]
    kill: Callable[[], None] | None
    has_started: bool = False
    silent_checks: int = 0
    queued: Mapping[str, control.QueueLengths] = dataclasses.field(default_factory=dict)
    state: control.WorkerState | None = None
    warnings: Sequence[str] = ()
    answered: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class ControlPlane:
    def __init__(self, settings: Settings) -> None:
        self.id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.config = ConfigWatch(settings.config)
        self.servable = asyncio.Event()
        self.draining = False
        self.worker_restarts: Callable[[], int] = lambda: 0
        self.admin = Admin(self.is_ready, self.overview)
        self._workers: dict[int, _Worker] = {}
        self._buckets: dict[str, int] = {}
        self._shares: dict[str, float] = {}
        self._demand = DemandMeter()
        self._providers = Providers(self._on_provider_keys, self.broadcast)
        self._warnings: list[str] = []
        self._certificates = CertificateStore()
        self._misnamed: dict[str, str] = {}

        config = self.config.config
        tokens, bridges = tokens_from_environment(), settings.bridges
        encrypt = settings.cluster.encrypt or bool(config.tls)
        self._own_bridge: BridgeProcess | None = None
        if config.clusters:
            _refuse_another_cluster(settings)
        elif not bridges:
            tokens = tokens or (secrets.token_urlsafe(32),)
            sock = addresses.listen("127.0.0.1", 0, "--bridge")
            bridges = (sock.getsockname(),)
            self._own_bridge = BridgeProcess(
                sock,
                dataclasses.replace(settings.cluster, encrypt=encrypt),
                tokens,
                [key.secret_env for key in config.keys if key.secret_env]
                + [model.secret_env for model in config.models if model.secret_env],
            )
        new_client = partial(
            BridgeClient,
            tokens=tokens,
            gateway_id=self.id,
            require_tls=encrypt,
            on_shares=self._on_shares,
        )
        self.clusters = Clusters(
            bridges, new_client, self._on_changes, self.broadcast, self._own_bridge is not None
        )
        self._on_config()
        # A gRPC port that starts without a certificate cannot be given one later.
        if config.tls and self._certificates.problem:
            raise UserError("The files of tls changed while the gateway started; start it again.")

    async def run(self) -> None:
        """Runs until cancelled, or until something goes wrong that the operator must fix."""
        jobs = [
            self._watch_workers(),
            self._follow_clusters(),
            self._report_load(),
            self._keep_reviewing(),
            self.config.run(self._on_config, self._reload_certificate),
            self._providers.run(),
        ]
        if self._own_bridge is not None:
            jobs.append(self._own_bridge.keep_running())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            if self._own_bridge is not None:
                await self._own_bridge.retire(STOP_SECONDS, terminate=True)

    async def serve_addresses(self) -> control.ServeAddresses:
        """Where to serve in place of Serve's proxy. The bridge knows once it has started."""
        assert self._own_bridge is not None
        await self._own_bridge.started.wait()
        return self._own_bridge.serve_addresses

    def kill_bridge(self) -> None:
        if self._own_bridge is not None:
            self._own_bridge.kill()

    def is_ready(self) -> bool:
        if not self._providers.has_tried_all or self.clusters.all_lost:
            return False
        return self.servable.is_set() and bool(self._responsive()) and not self._is_draining()

    def _is_draining(self) -> bool:
        """Ray's drain of the bridge's node counts only if the bridge is our child, on our node."""
        options = self.clusters.table.options if self._own_bridge else None
        return self.draining or bool(options and options.draining)

    def attach(
        self,
        number: int,
        send: Callable[[control.ToWorker], None],
        kill: Callable[[], None] | None = None,
    ) -> None:
        """A new worker gets the last table, even while no bridge is up."""
        self._workers[number] = _Worker(send, kill)
        send(control.CertificateUpdate(self._certificates.current))
        send(self._config_message())
        send(control.ProviderKeys(self._providers.key_sets))
        send(control.Shares(self._shares))
        for message in self.clusters.first_messages(self.servable.is_set()):
            send(message)
        send(control.StartServing())
        if self.draining:
            send(control.Drain())

    def detach(self, number: int) -> None:
        del self._workers[number]

    def broadcast(self, message: control.ToWorker) -> None:
        for worker in self._workers.values():
            worker.send(message)

    def drain(self) -> None:
        self.draining = True
        if self._own_bridge is not None:
            self._own_bridge.stop_replacing()
        self.broadcast(control.Drain())

    def on_message(self, number: int, message: control.FromChild) -> None:
        worker = self._workers[number]
        worker.silent_checks = 0
        if isinstance(message, control.Started):
            worker.has_started = True
            worker.warnings = message.warnings
            if worker.warnings:
                self._update_warnings()
        elif isinstance(message, control.Report):
            worker.queued = message.queued
            self._demand.add(message.demand)
            self.admin.add_report(message.measured)
            if message.urgent:
                self._send_load()
        elif isinstance(message, control.WantKeys):
            self._providers.fetch_early(message.source)
        elif isinstance(message, control.WorkerState):
            worker.state = message
            worker.answered.set()

    async def overview(self) -> Overview:
        workers = self._responsive()
        for worker in workers:
            worker.answered.clear()
            worker.send(control.Describe())
        # A worker that is too busy to answer is shown as it last was.
        with contextlib.suppress(asyncio.TimeoutError):
            answers = asyncio.gather(*(worker.answered.wait() for worker in workers))
            await asyncio.wait_for(answers, _STATE_SECONDS)
        clusters, pending = self.clusters.overviews(), self.config.pending()
        # Where clusters differ, the status shows one that answers.
        answering = sorted(clusters, key=lambda cluster: not cluster.reachable)
        connected = next((cluster for cluster in clusters if cluster.bridge), clusters[0])
        if self._certificates.problem:
            pending["certificate"] = self._certificates.problem
        return Overview(
            gateway_id=self.id,
            ready=self.is_ready(),
            draining=self._is_draining(),
            bridge=connected.bridge,
            contact_age=connected.contact_age,
            table=union(cluster.table for cluster in answering),
            clusters=[cluster for cluster in clusters if cluster.name],
            fallbacks=self._fallbacks(self.clusters.table),
            warnings=[*pending.values(), *self.clusters.warnings(), *self._warnings],
            worker_restarts=self.worker_restarts(),
            workers=[worker.state for worker in workers if worker.state is not None],
            config=self.config.config,
            pending=[*pending, *(["misnamed"] if self._misnamed else [])],
            loosened=self.config.loosened,
        )

    def _responsive(self) -> list[_Worker]:
        workers = (self._workers[number] for number in sorted(self._workers))
        return [w for w in workers if w.has_started and w.silent_checks < _CHECKS_UNTIL_STUCK]

    async def _watch_workers(self) -> None:
        while True:
            await asyncio.sleep(1)
            for number, worker in self._workers.items():
                worker.silent_checks += 1
                limit = _CHECKS_UNTIL_REPLACED if worker.has_started else _CHECKS_TO_START
                if worker.silent_checks == limit and worker.kill is not None:
                    logger.error("Worker %d has not reported for %d s; ending it.", number, limit)
                    worker.kill()

    async def _follow_clusters(self) -> None:
        if self._own_bridge is not None:
            await self._own_bridge.started.wait()
        await self.clusters.run()

    def _on_config(self) -> None:
        config = self.config.config
        # A key keeps its place in shared memory, so that a reload does not refill its bucket.
        kept = {k.name: self._buckets[k.name] for k in config.keys if k.name in self._buckets}
        taken = set(kept.values())
        free = (place for place in itertools.count() if place not in taken)
        self._buckets = kept | {k.name: next(free) for k in config.keys if k.name not in kept}
        self.clusters.configure(config)
        self._reload_certificate()
        self._providers.configure(config.jwt)
        self._misnamed = config_warnings.misnamed(config, self.clusters.table)
        self.broadcast(self._config_message())
        self.clusters.review(reconfigured=True)
        self._update_warnings()

    def _on_changes(self, changes: Sequence[Change]) -> None:
        if not self.servable.is_set() and self.clusters.table.servable_apps():
            self.servable.set()
        kinds = {change.kind for change in changes}
        only_replicas = kinds <= {REPLICA}
        if OPTIONS in kinds:
            self._reload_certificate()
        if not only_replicas:
            misnamed = config_warnings.misnamed(self.config.config, self.clusters.table)
            if misnamed != self._misnamed:
                # This goes before the table, so that no application is served without its guards.
                self._misnamed = misnamed
                self.broadcast(self._config_message())
        self.broadcast(self.clusters.table_update(changes, self.servable.is_set()))
        if not only_replicas:
            self._update_warnings()

    def _reload_certificate(self) -> None:
        self._certificates.reload(self.config.config, self.clusters.table.options)
        self.broadcast(control.CertificateUpdate(self._certificates.current))

    def _on_provider_keys(self) -> None:
        self.broadcast(control.ProviderKeys(self._providers.key_sets))
        self._update_warnings()

    def _on_shares(self) -> None:
        if (shares := self.clusters.shares) != self._shares:
            self._shares = shares
            self.broadcast(control.Shares(shares))

    def _config_message(self) -> control.ConfigUpdate:
        config = config_warnings.with_guards_of(self.config.config, self._misnamed)
        return control.ConfigUpdate(to_plain(config), self._buckets)

    def _fallbacks(self, table: Snapshot) -> dict[str, str]:
        options = table.options or ClusterOptions()
        reasons = {
            name: fallback_reason(name, app, options, self.config.config)
            for name, app in table.apps.items()
        }
        return {name: reason for name, reason in reasons.items() if reason}

    def _update_warnings(self) -> None:
        """Work out the warnings again, and log the new ones."""
        table = self.clusters.table
        options = table.options or ClusterOptions()
        self.config.cluster_certificates = options.tls_files or ()
        self.config.serves_grpc = bool(options.grpc.methods)
        warnings = config_warnings.warnings(self.config.config, table, self._fallbacks(table))
        warnings += self._providers.problems.values()
        warnings += {text for worker in self._workers.values() for text in worker.warnings}
        for warning in warnings:
            if warning not in self._warnings:
                logger.warning("%s", warning)
        self._warnings = warnings

    async def _keep_reviewing(self) -> None:
        """A key can come near its expiry while nothing else changes."""
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            if self._certificates.problem:
                self._reload_certificate()
            self._update_warnings()

    async def _report_load(self) -> None:
        while True:
            await asyncio.sleep(_LOAD_SECONDS)
            self._demand.advance(self.config.config.keys)
            self._send_load()

    def _send_load(self) -> None:
        queued = [worker.queued for worker in self._workers.values()]
        self.clusters.send_load(queued, self._demand.recent, self.admin.apps_with_traffic())


def _refuse_another_cluster(settings: Settings) -> None:
    own = settings.cluster
    if settings.bridges or own != ClusterSettings(
        cluster_timeout=own.cluster_timeout, encrypt=own.encrypt
    ):
        raise UserError(
            "With clusters in its configuration the gateway has no Ray; leave out --bridge and the "
            "application, and give --address, --link-ports, --link-handles and --no-meter to "
            "`gateway bridge`."
        )
