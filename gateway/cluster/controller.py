"""Follows the Serve controller, through restarts and replacements."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve._private.common import DeploymentID
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve._private.long_poll import LongPollNamespace

from gateway.cluster import remote

logger = logging.getLogger(__name__)

Key = tuple[str, str]  # application and deployment

_DESCRIBE_SECONDS = 2.0
_RETRY_SECONDS = 0.5
# A controller that is recovering can say "no replicas" for a moment.
_EMPTY_LIST_GRACE = 3.0


@dataclass
class View:
    """The last that was heard from the controller. It outlives the controller."""

    routes: dict[Key, Any] | None = None  # Serve's EndpointInfo, by ingress deployment
    replicas: dict[Key, list[Any]] = field(default_factory=dict)  # Serve's RunningReplicaInfo
    unavailable: set[Key] = field(default_factory=set)
    configs: dict[Key, Any] = field(default_factory=dict)  # Serve's DeploymentConfig
    description: dict[str, Any] = field(default_factory=dict)  # from `describe_cluster`
    services: dict[str, Any] = field(default_factory=dict)  # from `describe_services`


def deployment_id(key: Key) -> Any:
    return DeploymentID(name=key[1], app_name=key[0])


class ControllerWatch:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.view = View()
        self.controller: Any = None
        self.contact_at: float | None = None
        self._on_change = on_change
        self._watched: set[Key] = set()
        self._keys_changed = asyncio.Event()
        self._emptying: dict[Key, asyncio.TimerHandle] = {}
        self._servicers: tuple[str, ...] | None = None

    def watch(self, keys: Iterable[Key]) -> None:
        """Follow these deployments' replicas and configuration."""
        wanted = set(keys)
        for key in self._watched - wanted:
            self._set_replicas(key, [])
            del self.view.replicas[key]
            self.view.configs.pop(key, None)
            self.view.unavailable.discard(key)
        if wanted != self._watched:
            self._watched = wanted
            self._keys_changed.set()

    async def run(self) -> None:
        last_problem = ""
        while True:
            try:
                self.controller = await asyncio.to_thread(
                    ray.get_actor, SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE
                )
                last_problem = ""
                await self._follow()
            except (ValueError, RayError) as error:
                problem = type(error).__name__
                if problem != last_problem:
                    logger.info("Waiting for a Serve controller (%s).", problem)
                last_problem = problem
            except Exception:
                logger.exception("Could not follow the Serve controller; subscribing again.")
            self.controller = None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self) -> None:
        self._servicers = None
        await self._describe()
        tasks = [asyncio.create_task(loop()) for loop in (self._poll, self._describe_often)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _poll(self) -> None:
        seen: dict[Any, int] = {}
        while True:
            self._keys_changed.clear()
            keys: list[Any] = [LongPollNamespace.ROUTE_TABLE]
            for id in map(deployment_id, self._watched):
                keys.append((LongPollNamespace.DEPLOYMENT_TARGETS, id))
                keys.append((LongPollNamespace.DEPLOYMENT_CONFIG, id))
            seen = {key: seen.get(key, -1) for key in keys}
            poll = asyncio.ensure_future(self.controller.listen_for_change.remote(seen))
            interruption = asyncio.create_task(self._keys_changed.wait())
            try:
                await asyncio.wait([poll, interruption], return_when=asyncio.FIRST_COMPLETED)
                updates = poll.result() if poll.done() else None
            finally:
                interruption.cancel()
                poll.cancel()
            if isinstance(updates, dict):
                # First, so that no application is published before it is known what it needs.
                await self._describe(notify=False)
                for key, update in updates.items():
                    self._apply(key, update.object_snapshot)
                    seen[key] = update.snapshot_id
                self._on_change()

    def _apply(self, poll_key: Any, value: Any) -> None:
        if poll_key == LongPollNamespace.ROUTE_TABLE:
            self.view.routes = {(id.app_name, id.name): info for id, info in value.items()}
            return
        namespace, id = poll_key
        key = (id.app_name, id.name)
        if key not in self._watched:
            return
        if namespace == LongPollNamespace.DEPLOYMENT_CONFIG:
            self.view.configs[key] = value
            return
        if value.is_available:
            self.view.unavailable.discard(key)
        else:
            self.view.unavailable.add(key)
        if value.running_replicas or not value.is_available or not self.view.replicas.get(key):
            self._set_replicas(key, value.running_replicas)
        elif key not in self._emptying:
            # Safe, because a replica that really stops tells the workers itself.
            loop = asyncio.get_running_loop()
            self._emptying[key] = loop.call_later(_EMPTY_LIST_GRACE, self._empty, key)

    def _empty(self, key: Key) -> None:
        self._set_replicas(key, [])
        self._on_change()

    def _set_replicas(self, key: Key, replicas: list[Any]) -> None:
        if timer := self._emptying.pop(key, None):
            timer.cancel()
        self.view.replicas[key] = replicas

    async def _describe_often(self) -> None:
        while True:
            await asyncio.sleep(_DESCRIBE_SECONDS)
            await self._describe()

    async def _describe(self, notify: bool = True) -> None:
        description = await self.controller.__ray_call__.remote(remote.describe_cluster)
        self.contact_at = time.monotonic()
        if description["grpc_servicers"] != self._servicers:
            self._servicers = description["grpc_servicers"]
            self.view.services = await self._find_services(description["grpc_servicers"])
        if description != self.view.description:
            self.view.description = description
            if notify:
                self._on_change()

    async def _find_services(self, servicers: tuple[str, ...]) -> dict[str, Any]:
        if not servicers:
            return {}
        try:
            # The controller has the environment in which Serve's proxies import these.
            call = self.controller.__ray_call__.remote(remote.describe_services, servicers)
            return dict(await call)
        except ray.exceptions.RayTaskError as error:
            logger.error("Cannot load the cluster's grpc_servicer_functions: %r", error.cause)
            return {"error": f"grpc_servicer_functions cannot be loaded: {error.cause!r}"}
