"""Follows the Serve controller, through restarts and replacements."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from gateway.control.records import DeploymentKey, GrpcMethod, GrpcServices
from gateway.ray_compat.driver.actor_calls import (
    ActorGoneError,
    ActorNotFoundError,
    CallError,
    RemoteError,
)
from gateway.ray_compat.driver.controller import Controller
from gateway.ray_compat.driver.descriptions import (
    ClusterDescription,
    DeploymentConfig,
    DeploymentSpec,
    DeploymentStatus,
    DeploymentUpdate,
    Route,
    RunningReplica,
    ServeStatus,
)

logger = logging.getLogger(__name__)

_DESCRIBE_SECONDS = 2.0
_SILENCE_SECONDS = 5.0
_LIST_SECONDS = 10.0
_RETRY_SECONDS = 0.5

T = TypeVar("T")


@dataclass
class ClusterView:
    """The last that was heard from the controller. It is kept while the controller is away."""

    description: ClusterDescription | None = None
    services: GrpcServices = field(default_factory=GrpcServices)
    specs: dict[DeploymentKey, DeploymentSpec] = field(default_factory=dict)  # of all deployments
    routes: dict[DeploymentKey, Route] | None = None  # by ingress
    is_shut_down: bool = False  # no controller exists, not even one that is restarting
    status: ServeStatus = field(default_factory=lambda: ServeStatus({}, frozenset()))
    # Of the watched deployments only:
    configs: dict[DeploymentKey, DeploymentConfig] = field(default_factory=dict)
    replicas: dict[DeploymentKey, Sequence[RunningReplica]] = field(default_factory=dict)
    unavailable: set[DeploymentKey] = field(default_factory=set)
    unreadable: dict[DeploymentKey, str] = field(default_factory=dict)  # why its updates fail

    def status_of(self, key: DeploymentKey) -> DeploymentStatus | None:
        app = self.status.apps.get(key[0])
        return app.deployments.get(key[1]) if app else None


class ControllerWatch:
    """Each deployment has a long poll of its own, so that its changes cost the others nothing."""

    def __init__(
        self,
        on_replicas: Callable[[DeploymentKey], None],
        on_status: Callable[[ServeStatus], None],
        on_layout: Callable[[], None],
    ) -> None:
        """`on_status` gets the status that has been replaced. `on_layout` is for all else."""
        self.view = ClusterView()
        self.controller: Controller | None = None
        self.contact_at: float | None = None
        self._on_replicas = on_replicas
        self._on_status = on_status
        self._on_layout = on_layout
        self._connected = asyncio.Event()
        self._polls: dict[DeploymentKey, asyncio.Task[None]] = {}
        self._listing = asyncio.Lock()
        self._listed_at = 0.0
        self._status_problem = ""
        self._loaded_servicers: tuple[str, ...] | None = None

    @property
    def is_interrupted(self) -> bool:
        """The controller has answered before, and is now frozen, restarting or recovering."""
        view = self.view
        if self.contact_at is None or view.description is None or view.is_shut_down:
            return False
        is_silent = time.monotonic() - self.contact_at > _SILENCE_SECONDS
        return self.controller is None or is_silent or view.description.is_recovering

    def watch(self, keys: set[DeploymentKey]) -> None:
        """Follow the replicas and configuration of exactly these deployments."""
        for key in self._polls.keys() - keys:
            self._polls.pop(key).cancel()
            self.view.replicas.pop(key, None)
            self.view.unreadable.pop(key, None)
            self.view.configs.pop(key, None)
            self.view.unavailable.discard(key)
            self._on_replicas(key)
        for key in keys - self._polls.keys():
            self._polls[key] = asyncio.create_task(
                self._poll(
                    f"deployment {key[1]} of {key[0]}",
                    partial(Controller.watch_deployment, key=key),
                    partial(self._apply_deployment, key),
                    partial(self._set_unreadable, key),
                )
            )

    async def run(self) -> None:
        routes = self._poll("the routes", Controller.watch_routes, self._apply_routes)
        await asyncio.gather(self._stay_connected(), routes)

    async def _stay_connected(self) -> None:
        last_problem = ""
        while True:
            try:
                self.controller = controller = await Controller.find()
                self._loaded_servicers = None
                await self._describe(controller)
                await self._read_status(controller)
                await self._list_deployments()
                self._connected.set()
                self.view.is_shut_down = False
                self._on_layout()
                last_problem = ""
                await self._keep_describing(controller)
            except RemoteError as error:
                level, problem = logging.ERROR, f"Cannot question Serve: {error}"
            except CallError as error:
                level, problem = logging.INFO, "Waiting for Serve to start on this cluster."
                if isinstance(error, ActorNotFoundError) and not self.view.is_shut_down:
                    self.view.is_shut_down = True
                    self._set_status(ServeStatus({}, frozenset()))
                    self._on_layout()
            except Exception as error:
                level, problem = logging.ERROR, f"Cannot follow Serve: {error!r}"
            if problem != last_problem:
                logger.log(level, "%s", problem)
                last_problem = problem
            self._connected.clear()
            self.controller = None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _poll(
        self,
        subject: str,
        subscribe: Callable[[Controller], AsyncIterator[T]],
        apply: Callable[[T], Awaitable[None]],
        on_lasting_failure: Callable[[str], None] = lambda _: None,
    ) -> None:
        """A new subscription begins with the present state, so a failure loses no update."""
        last_problem = ""
        while True:
            await self._connected.wait()
            if self.controller is None:
                continue
            try:
                async for update in subscribe(self.controller):
                    await apply(update)
                    last_problem = ""
            except Exception as error:
                # `_stay_connected` reports a controller that is gone.
                if not isinstance(error, ActorGoneError):
                    if last_problem:
                        on_lasting_failure(repr(error))
                    if repr(error) != last_problem:
                        logger.exception("Could not take an update of %s; trying again.", subject)
                    last_problem = repr(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _apply_routes(self, routes: dict[DeploymentKey, Route]) -> None:
        # List first: an application's record depends on the specs of its deployments.
        await self._list_deployments()
        self.view.routes = routes
        self._on_layout()

    async def _apply_deployment(self, key: DeploymentKey, update: DeploymentUpdate) -> None:
        # Replicas first, so that one that has left gets no requests while we wait for the listing.
        if update.replica_set is not None:
            self.view.replicas[key] = update.replica_set.replicas
            if update.replica_set.available:
                self.view.unavailable.discard(key)
            else:
                self.view.unavailable.add(key)
            self._on_replicas(key)
        if update.config is not None:
            await self._list_deployments()
            self.view.configs[key] = update.config
            self._on_layout()
        if self.view.unreadable.pop(key, None):
            self._on_replicas(key)

    def _set_unreadable(self, key: DeploymentKey, problem: str) -> None:
        self.view.unreadable[key] = problem
        self._on_replicas(key)

    async def _keep_describing(self, controller: Controller) -> None:
        while True:
            await asyncio.sleep(_DESCRIBE_SECONDS)
            await self._describe(controller)
            await self._read_status(controller)
            if time.monotonic() - self._listed_at > _LIST_SECONDS or self._has_unlisted():
                await self._list_deployments()

    async def _read_status(self, controller: Controller) -> None:
        """Routing does not need the status, so a failure to read it is only logged."""
        try:
            self._set_status(await controller.read_status())
        except RemoteError as error:
            if str(error) != self._status_problem:
                self._status_problem = str(error)
                logger.warning("Cannot read the states of Serve's applications: %s", error)

    def _set_status(self, status: ServeStatus) -> None:
        before, self.view.status = self.view.status, status
        if status != before:
            self._on_status(before)

    def _has_unlisted(self) -> bool:
        """No long poll announces an application without a route, but the status names it."""
        apps, specs = self.view.status.apps, self.view.specs
        return any((app, name) not in specs for app in apps for name in apps[app].deployments)

    async def _describe(self, controller: Controller) -> None:
        description = await controller.describe_cluster()
        self.contact_at = time.monotonic()
        if description.grpc_servicers != self._loaded_servicers:
            self.view.services = await _load_services(controller, description.grpc_servicers)
            self._loaded_servicers = description.grpc_servicers
        if not description.knows_proxies and self.view.description is not None:
            description = description._replace(proxies=self.view.description.proxies)
        if description != self.view.description:
            self.view.description = description
            self._on_layout()

    async def _list_deployments(self) -> None:
        """Callers that wait for the lock together share one listing."""
        asked_at = time.monotonic()
        async with self._listing:
            if self._listed_at >= asked_at:
                return
            if self.controller is None:
                raise ActorGoneError("the controller is away")
            started_at = time.monotonic()
            specs = await self.controller.list_deployments()
            self._listed_at = started_at
            if specs != self.view.specs:
                self.view.specs = specs
                self._on_layout()


async def _load_services(controller: Controller, import_paths: Sequence[str]) -> GrpcServices:
    if not import_paths:
        return GrpcServices()
    try:
        servicers = await controller.load_servicers(import_paths)
    except RemoteError as error:
        logger.error("Cannot load the cluster's grpc_servicer_functions: %s", error)
        return GrpcServices(error=f"grpc_servicer_functions cannot be loaded: {error}")
    methods = {path: GrpcMethod(**fields) for path, fields in servicers.methods.items()}
    problem = None
    if servicers.problems:
        problem = f"grpc_servicer_functions cannot be loaded: {'; '.join(servicers.problems)}"
        logger.error("Some gRPC methods are unavailable, because %s", problem)
    return GrpcServices(methods, servicers.files, problem)
