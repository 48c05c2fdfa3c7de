"""Follows the Serve controller, through restarts and replacements."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve._private.common import DeploymentID
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve._private.long_poll import LongPollNamespace

from gateway.bridge import remote

logger = logging.getLogger(__name__)

Key = tuple[str, str]  # application and deployment

_TARGETS, _CONFIG = LongPollNamespace.DEPLOYMENT_TARGETS, LongPollNamespace.DEPLOYMENT_CONFIG
_DESCRIBE_SECONDS = 2.0
_LIST_SECONDS = 10.0
_RETRY_SECONDS = 0.5
# A controller that is recovering can say "no replicas" for a moment.
_EMPTY_LIST_GRACE = 3.0


@dataclass
class View:
    """The last that was heard from the controller. It outlives the controller."""

    routes: dict[Key, Any] | None = None  # Serve's EndpointInfo, by ingress deployment
    replicas: dict[Key, list[Any]] = field(default_factory=dict)  # Serve's RunningReplicaInfo
    unavailable: set[Key] = field(default_factory=set)
    is_shut_down: bool = False  # no controller exists, not even one that is restarting
    configs: dict[Key, Any] = field(default_factory=dict)  # Serve's DeploymentConfig
    # From `describe_cluster`, and under "deployments" from `describe_deployments`.
    description: dict[str, Any] = field(default_factory=dict)
    services: dict[str, Any] = field(default_factory=dict)  # from `describe_services`


def deployment_id(key: Key) -> Any:
    return DeploymentID(name=key[1], app_name=key[0])


class ControllerWatch:
    """Each deployment has a long poll of its own, so that its changes cost the others nothing."""

    def __init__(self, on_replicas: Callable[[Key], None], on_layout: Callable[[], None]) -> None:
        """`on_replicas` hears that a deployment's replicas changed, `on_layout` of all else."""
        self.view = View()
        self.controller: Any = None
        self.contact_at: float | None = None
        self._on_replicas = on_replicas
        self._on_layout = on_layout
        self._connected = asyncio.Event()
        self._polls: dict[Key, asyncio.Task[None]] = {}
        self._emptying: dict[Key, asyncio.TimerHandle] = {}
        self._listing = asyncio.Lock()
        self._listed_at = 0.0
        self._servicers: tuple[str, ...] | None = None

    def watch(self, keys: set[Key]) -> None:
        """Follow these deployments' replicas and configuration."""
        for key in self._polls.keys() - keys:
            self._polls.pop(key).cancel()
            self._set_replicas(key, [])
            del self.view.replicas[key]
            self.view.configs.pop(key, None)
            self.view.unavailable.discard(key)
        for key in keys - self._polls.keys():
            topics = [(namespace, deployment_id(key)) for namespace in (_TARGETS, _CONFIG)]
            poll = self._poll(f"deployment {key[1]} of {key[0]}", topics, partial(self._apply, key))
            self._polls[key] = asyncio.create_task(poll)

    async def run(self) -> None:
        routes = self._poll("the routes", [LongPollNamespace.ROUTE_TABLE], self._apply_routes)
        await asyncio.gather(self._stay_connected(), routes)

    async def _stay_connected(self) -> None:
        last_problem = ""
        while True:
            try:
                self.controller = await asyncio.to_thread(
                    ray.get_actor, SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE
                )
                self._servicers = None
                await self._describe()
                await self._list_deployments()
                self._connected.set()
                self.view.is_shut_down = False
                self._on_layout()
                last_problem = ""
                await self._describe_often()
            except RayTaskError as error:
                level, problem = logging.ERROR, f"Cannot question Serve: {error.cause!r}"
            except (ValueError, RayError) as error:
                level, problem = logging.INFO, "Waiting for Serve to start on this cluster."
                if isinstance(error, ValueError) and not self.view.is_shut_down:
                    self.view.is_shut_down = True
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
        topics: Iterable[Any],
        apply: Callable[[Mapping[Any, Any]], Awaitable[None]],
    ) -> None:
        controller: Any = None
        last_problem = ""
        seen: dict[Any, int] = {}
        while True:
            await self._connected.wait()
            if self.controller is None:
                continue
            if controller is not self.controller:
                controller, seen = self.controller, dict.fromkeys(topics, -1)
            try:
                updates = await controller.listen_for_change.remote(seen)
                if isinstance(updates, dict):
                    await apply({topic: u.object_snapshot for topic, u in updates.items()})
                    seen |= {topic: u.snapshot_id for topic, u in updates.items()}
                last_problem = ""
            except Exception as error:
                # `_stay_connected` reports a controller that is gone.
                if not isinstance(error, RayActorError) and repr(error) != last_problem:
                    logger.exception("Could not take an update of %s; trying again.", subject)
                    last_problem = repr(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _apply_routes(self, updates: Mapping[Any, Any]) -> None:
        for routes in updates.values():
            # First, so that no application is published before it is known what it needs.
            await self._list_deployments()
            self.view.routes = {(id.app_name, id.name): info for id, info in routes.items()}
            self._on_layout()

    async def _apply(self, key: Key, updates: Mapping[Any, Any]) -> None:
        values = {namespace: value for (namespace, _), value in updates.items()}
        if _CONFIG in values:
            await self._list_deployments()
            self.view.configs[key] = values[_CONFIG]
            self._on_layout()
        if _TARGETS in values:
            self._apply_targets(key, values[_TARGETS])

    def _apply_targets(self, key: Key, targets: Any) -> None:
        replicas = list(targets.running_replicas)
        # Before 2.61, a failed rollout counts as unavailable even while old replicas run.
        if targets.is_available or replicas:
            self.view.unavailable.discard(key)
        else:
            self.view.unavailable.add(key)
        if replicas or not targets.is_available or not self.view.replicas.get(key):
            self._set_replicas(key, replicas)
        elif key not in self._emptying:
            # Safe, because a replica that really stops tells the workers itself.
            loop = asyncio.get_running_loop()
            self._emptying[key] = loop.call_later(_EMPTY_LIST_GRACE, self._set_replicas, key, [])

    def _set_replicas(self, key: Key, replicas: list[Any]) -> None:
        if timer := self._emptying.pop(key, None):
            timer.cancel()
        self.view.replicas[key] = replicas
        self._on_replicas(key)

    async def _describe_often(self) -> None:
        while True:
            await asyncio.sleep(_DESCRIBE_SECONDS)
            await self._describe()
            if time.monotonic() - self._listed_at > _LIST_SECONDS:
                await self._list_deployments()

    async def _describe(self) -> None:
        description = await self._ask(remote.describe_cluster)
        self.contact_at = time.monotonic()
        if description["grpc_servicers"] != self._servicers:
            self.view.services = await self._find_services(description["grpc_servicers"])
            self._servicers = description["grpc_servicers"]
        self._update_description(description)

    async def _list_deployments(self) -> None:
        """Those who ask at about the same time share one listing."""
        asked_at = time.monotonic()
        async with self._listing:
            if self._listed_at < asked_at:
                started_at = time.monotonic()
                deployments = await self._ask(remote.describe_deployments)
                self._listed_at = started_at
                self._update_description({"deployments": deployments})

    def _update_description(self, news: Mapping[str, Any]) -> None:
        description = {**self.view.description, **news}
        if description != self.view.description:
            self.view.description = description
            self._on_layout()

    async def _find_services(self, servicers: tuple[str, ...]) -> dict[str, Any]:
        if not servicers:
            return {}
        try:
            # The controller has the environment in which Serve's proxies import these.
            return dict(await self._ask(remote.describe_services, servicers))
        except RayTaskError as error:
            logger.error("Cannot load the cluster's grpc_servicer_functions: %r", error.cause)
            return {"error": f"grpc_servicer_functions cannot be loaded: {error.cause!r}"}

    async def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.controller is None:
            raise RayActorError()
        return await self.controller.__ray_call__.remote(function, *arguments)
