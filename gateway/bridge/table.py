"""Turns the controller's view into the table's records, and keeps the table up to date."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from gateway.bridge.controller import ClusterView, ControllerWatch
from gateway.bridge.installer import Installation, Installer
from gateway.config.settings import ClusterSettings
from gateway.control import records as states
from gateway.control.records import (
    STATE,
    AppRecord,
    AppState,
    Backpressure,
    Change,
    ClusterOptions,
    DeploymentKey,
    DeploymentRecord,
    DeploymentState,
    DiscoveredModel,
    LlmApp,
    ReplicaRecord,
    RoutePattern,
    ServeProxy,
    Snapshot,
)
from gateway.ray_compat import names
from gateway.ray_compat.driver import Node
from gateway.ray_compat.driver.actor_calls import CallError
from gateway.ray_compat.driver.controller import Controller
from gateway.ray_compat.driver.descriptions import (
    AppStatus,
    ClusterDescription,
    DeploymentSpec,
    DeploymentStatus,
    Route,
    ServeStatus,
)
from gateway.ray_compat.driver.llm_apps import LlmApplication

logger = logging.getLogger(__name__)

_JAVA = "its replicas run Java"
_BY_STATUS = {
    "NOT_STARTED": states.STARTING,
    "DEPLOYING": states.STARTING,
    "UPDATING": states.STARTING,
    "RUNNING": states.RUNNING,
    "HEALTHY": states.RUNNING,
    "UPSCALING": states.SCALING_UP,
    "DOWNSCALING": states.SCALING_DOWN,
    "UNHEALTHY": states.UNHEALTHY,
    "DEPLOY_FAILED": states.FAILED,
    "DELETING": states.DELETING,
}
_WHILE_DEPLOYING = (states.WAITING, states.STARTING, states.UPDATING)  # the worst first
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HEAD, _TAIL = 500, 2500  # characters kept of a long message; a traceback ends with its error
_RETRY_SECONDS = 1.0

Versions = dict[str, str | None]  # of an application's deployments, by name


def deployment_part(
    view: ClusterView,
    key: DeploymentKey,
    agents: Mapping[str, Installation],
    is_routed: bool = False,
) -> Snapshot:
    """One deployment's record, and one for each of its replicas that has an agent.

    `is_routed` means that an ingress request router chooses its replicas. That router runs the
    deployment's own request router, so a custom one needs no fallback.
    """
    # Without a controller no new replica will start, so requests should not wait for one.
    unavailable = key in view.unavailable or (view.is_shut_down and not view.replicas.get(key))
    config, status = view.configs.get(key), view.status_of(key)
    paused = status is not None and status.has_no_capacity
    fallback = names.fallback_reason(autoscales=bool(config and config.autoscaling))
    # The last list of replicas is still better than a fallback that has no proxy to go to.
    has_proxy = view.description is not None and bool(view.description.proxies.nodes)
    if key in view.unreadable and (has_proxy or not view.replicas.get(key)):
        fallback = f"the gateway cannot read what Serve says about it ({view.unreadable[key]})"
    if config is None:
        # Publish no replica yet: the deployment may have a router that must not be bypassed.
        record = DeploymentRecord(not unavailable, fallback=fallback, paused=paused)
        return Snapshot(deployments={key: record})

    if config.balance is None and not is_routed:
        fallback = f"it uses the custom request router {config.router}"
    # A replica is on Ray's ring before it has an agent, so it is on ours too.
    listed = view.replicas.get(key, ())
    ring = config.ring and config.ring._replace(replicas=tuple(sorted(r.id for r in listed)))
    zones = view.description.zones if view.description else {}
    replicas = {}
    for replica in listed:
        agent = agents.get(replica.id)
        if replica.is_java:
            fallback = _JAVA
        elif agent and agent.error:
            fallback = f"the agent cannot start in its replicas ({agent.error})"
        elif agent and agent.port is not None:
            replicas[replica.id] = ReplicaRecord(
                deployment=key,
                host=replica.node_ip,
                port=agent.port,
                capacity=replica.capacity,
                node=replica.node_id,
                zone=replica.zone or zones.get(replica.node_id or ""),
                models=replica.models,
            )
    record = DeploymentRecord(
        available=not unavailable,
        scales_to_zero=config.scales_to_zero,
        max_queued=config.max_queued,
        refusal=Backpressure(*config.backpressure or ()),
        balance=config.balance or "least-load",
        fallback=fallback,
        paused=paused,
        ring=ring,
        router_difference=None if is_routed else config.router_difference,
    )
    return Snapshot(deployments={key: record}, replicas=replicas)


def app_record(
    route: Route,
    ingress: str,
    deployment: DeploymentRecord,
    router: tuple[str, DeploymentRecord] | None,
    llm: LlmApp | None,
) -> AppRecord:
    """`deployment` is the record of the ingress, and `router` is what chooses its replicas."""
    fallback = deployment.fallback
    if route.is_java:
        fallback = _JAVA
    elif router and not names.asks_ingress_routers():
        fallback = "it has an ingress request router, which the gateway cannot ask on this Ray"
    elif router and router[1].fallback and not fallback:
        fallback = f"its ingress request router cannot be asked, because {router[1].fallback}"
    patterns = tuple(RoutePattern(*pattern) for pattern in route.patterns)
    # Ray's prefix router reads the prompt from a handle call, and fails on a proxy's request.
    difference = None if deployment.balance == "prefix" else deployment.router_difference
    asked = router[0] if router else None
    return AppRecord(route.prefix, ingress, patterns, fallback, llm, difference, asked)


def grpc_methods(agents: Iterable[Installation], last: AppRecord | None) -> tuple[str, ...] | None:
    """Those that any replica of an ingress has. While none runs, what the last ones had."""
    reports = [agent.grpc_methods for agent in agents if agent.grpc_methods is not None]
    if not reports:
        return last.grpc_methods if last else None
    return tuple(sorted({path for paths in reports for path in paths}))


def app_state(app: AppStatus) -> AppState:
    """Serve's status of an application, as the record that gateways show."""
    deployments = {encodable(name): _deployment_state(d) for name, d in app.deployments.items()}
    state = _BY_STATUS.get(app.status, app.status.lower())
    if state == states.STARTING:
        present = {each.state for each in deployments.values()}
        state = next(filter(present.__contains__, _WHILE_DEPLOYING), state)
    route, ingress = app.route and encodable(app.route), app.ingress and encodable(app.ingress)
    return AppState(state, _message(app.message), route, ingress, deployments)


def _deployment_state(deployment: DeploymentStatus) -> DeploymentState:
    state = _BY_STATUS.get(deployment.status, deployment.status.lower())
    message = deployment.message
    # Serve has no status for this, and says it in its message only after half a minute.
    if state in (states.STARTING, states.SCALING_UP) and (
        deployment.lacks or "to be scheduled" in message
    ):
        state = states.WAITING
        if "to be scheduled" not in message:
            asked = ", ".join(f"{name}: {n:g}" for name, n in sorted(deployment.lacks.items()))
            message = f"No node has the resources free that a replica asks for ({asked})."
    elif state == states.STARTING and deployment.running:
        state = states.UPDATING
    elif state == states.RUNNING and not deployment.target:
        state = states.SCALED_TO_ZERO
    callees = tuple((encodable(app), encodable(name)) for app, name in deployment.callees)
    return DeploymentState(state, _message(message), deployment.running, deployment.target, callees)


def _message(text: str | None) -> str:
    text = _COLOUR.sub("", text or "").strip()
    return encodable(
        text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]}\n...\n{text[-_TAIL:]}"
    )


def encodable(text: str) -> str:
    """An exception may quote half a surrogate pair, which no message could carry."""
    return text.encode(errors="backslashreplace").decode()


class LlmDiscovery:
    """Finds the models of ray.serve.llm applications, each time that one is deployed."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.apps: dict[str, LlmApp] = {}
        self._on_change = on_change
        self._specs: dict[DeploymentKey, DeploymentSpec] | None = None
        self._versions: dict[str, Versions] = {}  # of `_specs`, by application
        self._read: dict[DeploymentKey, Versions] = {}  # as they were last read, by ingress
        self._reading: asyncio.Task[None] | None = None

    @property
    def is_reading(self) -> bool:
        return self._reading is not None

    def follow(self, view: ClusterView, controller: Controller | None) -> None:
        """Read, in the background, the applications that are new or have a new version."""
        if view.specs is not self._specs:
            self._specs, self._versions = view.specs, {}
            for (app, name), spec in view.specs.items():
                self._versions.setdefault(app, {})[name] = spec.version
        current = {key: self._versions.get(key[0], {}) for key in view.routes or ()}
        with_route = {app for app, _ in current}
        self._read = {key: read for key, read in self._read.items() if key in current}
        self.apps = {name: app for name, app in self.apps.items() if name in with_route}
        unread = {key: now for key, now in current.items() if self._read.get(key) != now}
        if unread and controller is not None and self._reading is None:
            self._reading = asyncio.create_task(self._read_apps(controller, unread))

    def model_servers(self) -> set[DeploymentKey]:
        return {(name, model.server) for name, app in self.apps.items() for model in app.models}

    async def _read_apps(
        self, controller: Controller, unread: dict[DeploymentKey, Versions]
    ) -> None:
        try:
            found = await controller.find_llm_apps(unread)
            for name, ingress in unread:
                if name in found:
                    spec = (self._specs or {}).get((name, ingress))
                    self.apps[name] = _llm_record(
                        name, found[name], spec.llm_timeout if spec else None
                    )
                else:
                    self.apps.pop(name, None)
            self._read.update(unread)
        except CallError as error:
            logger.warning("Could not look for models (%s); trying again.", error)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._reading = None
            self._on_change()


def _llm_record(name: str, app: LlmApplication, timeout: float | None) -> LlmApp:
    if app.error:
        logger.warning(
            "Cannot read the models of %s, so its own ingress serves it: %s", name, app.error
        )
    models = tuple(DiscoveredModel(**model._asdict()) for model in app.models)
    return LlmApp(models, app.customised, timeout=timeout, reason=app.reason)


class TableBuilder:
    """Keeps the table as one part for each deployment.

    A change to a deployment's replicas rebuilds only that part, so it costs the same in a cluster
    of any size. Any other change is one of "layout", and rebuilds every part.
    """

    def __init__(
        self,
        settings: ClusterSettings,
        secrets: Sequence[str],
        node: Node,
        on_stale: Callable[[], None],
    ) -> None:
        """`on_stale` asks for a call of `refresh`."""
        self.snapshot = Snapshot()
        self.watch = ControllerWatch(
            self._replicas_changed, self._status_changed, self._layout_changed
        )
        self._llm = LlmDiscovery(self._layout_changed)
        self._installer = Installer(settings, secrets, self._replicas_changed)
        self._node = node
        self._encrypt = settings.encrypt
        self._on_stale = on_stale
        self._wanted: set[DeploymentKey] = set()
        self._published: set[DeploymentKey] = set()  # those that gateways send requests to
        self._observations: dict[tuple[str, object], Change] = {}  # not yet taken
        self._ingresses: dict[str, DeploymentKey] = {}
        self._routers: dict[str, DeploymentKey] = {}  # those that choose an ingress's replica
        self._parts: dict[DeploymentKey, Snapshot] = {}
        self._stale: set[DeploymentKey] = set()
        self._layout_is_stale = True
        self._failing: set[DeploymentKey] = set()

    def want(self, keys: set[DeploymentKey]) -> None:
        """Have these deployments in the table too, if they exist."""
        if keys != self._wanted:
            self._wanted = keys
            self._layout_changed()

    def refresh(self) -> list[Change]:
        """Bring `snapshot` up to date, and return what changed."""
        view = self.watch.view
        if view.routes is None or view.description is None:
            return []
        options = self.snapshot.options
        if self._layout_is_stale:
            self._follow_layout()
            options = self._cluster_options(view.description)
            self._layout_is_stale = False
        parts = self._rebuild_stale_parts()

        # Compare the parts together, since an application moves to another with its ingress.
        old = _merge(self._parts.pop(key) for key in parts if key in self._parts)
        new = _merge(parts.values())
        old.options, new.options = self.snapshot.options, options
        self._parts.update((key, part) for key, part in parts.items() if part.deployments)
        changes = new.changes_since(old)
        self.snapshot.apply(changes)
        return changes

    def observe(self, change: Change) -> None:
        self.snapshot.apply([change])
        self._observations[change.kind, change.key] = change
        self._on_stale()

    def take_observations(self) -> list[Change]:
        """The changes to states and activity since the last call."""
        taken, self._observations = self._observations, {}
        return list(taken.values())

    def count_pending(self) -> int:
        """How many answers, from the controller and from agents, the table still waits for."""
        unheard = sum(map(self._is_unheard, self._published))
        description = self.watch.view.description
        unheard += description is not None and not description.knows_proxies
        return unheard + self._installer.count_pending() + self._llm.is_reading

    def _cluster_options(self, description: ClusterDescription) -> ClusterOptions:
        view, node = self.watch.view, self._node
        return ClusterOptions(
            cluster=node.cluster,
            ray=node.ray_version,
            node=node.id,
            zone=node.zone,
            encrypt=self._encrypt,
            proxy=ServeProxy(**description.proxies._asdict()),
            grpc=view.services,
            draining=node.id in view.status.draining_nodes,
            losses=names.losses(),
            finds_models=names.finds_models(),
            **description.options,
        )

    def _is_unheard(self, key: DeploymentKey) -> bool:
        if names.TABLE.lost:
            return False  # Nothing will be heard.
        view = self.watch.view
        config, status = view.configs.get(key), view.status_of(key)
        # A deployment that is starting or broken may never announce a replica, so do not wait.
        if status is not None and not status.running:
            return config is None and not status.target
        return config is None or not (key in view.replicas or config.scales_to_zero)

    def _status_changed(self, before: ServeStatus) -> None:
        now = self.watch.view.status
        for name in before.apps.keys() - now.apps.keys():
            self.observe(Change(STATE, encodable(name), None))
        for name, app in now.apps.items():
            if app != before.apps.get(name):
                self.observe(Change(STATE, encodable(name), app_state(app)))
                for deployment, status in app.deployments.items():
                    record = self.snapshot.deployments.get((name, deployment))
                    if record is not None and record.paused != status.has_no_capacity:
                        self._replicas_changed((name, deployment))
        if self._node.id in before.draining_nodes ^ now.draining_nodes:
            self._layout_changed()

    def _replicas_changed(self, key: DeploymentKey) -> None:
        self._stale.add(key)
        # An application's record says whether its router can be asked.
        if self._routers.get(key[0]) == key and key[0] in self._ingresses:
            self._stale.add(self._ingresses[key[0]])
        self._on_stale()

    def _layout_changed(self) -> None:
        self._layout_is_stale = True
        self._on_stale()

    def _follow_layout(self) -> None:
        view = self.watch.view
        self._llm.follow(view, self.watch.controller)
        self._installer.set_grpc_methods(view.services.methods)
        self._ingresses = {key[0]: key for key in view.routes or ()}
        self._routers = {key[0]: key for key, spec in view.specs.items() if spec.routes_ingress}
        wanted = self._wanted & view.specs.keys()
        routers = (key for app, key in self._routers.items() if app in self._ingresses)
        self._published = {*self._ingresses.values(), *self._llm.model_servers(), *wanted, *routers}
        watched = self._published | view.specs.keys()
        self._stale |= watched
        self.watch.watch(watched)  # It reports each deployment that it drops as changed.

    def _rebuild_stale_parts(self) -> dict[DeploymentKey, Snapshot]:
        """A deployment that fails keeps its old part, and does not hold up the others."""
        parts = {}
        stale, self._stale = self._stale, set()
        for key in stale:
            try:
                parts[key] = self._build_part(key)
                self._failing.discard(key)
            except Exception:
                if key not in self._failing:
                    self._failing.add(key)
                    logger.exception("Could not update %s of %s; trying again.", key[1], key[0])
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._replicas_changed, key)
        return parts

    def _build_part(self, key: DeploymentKey) -> Snapshot:
        view, (app, name) = self.watch.view, key
        is_published = key in self._published
        self._installer.follow(key, view.replicas.get(key, ()), is_published)
        if not is_published:
            return Snapshot()
        agents, is_ingress = self._installer.installations, self._ingresses.get(app) == key
        router_key = self._routers.get(app) if is_ingress else None
        part = deployment_part(view, key, agents.get(key, {}), is_routed=router_key is not None)
        if view.routes and is_ingress:
            router = None
            if router_key is not None:
                its_part = deployment_part(view, router_key, agents.get(router_key, {}))
                router = (router_key[1], its_part.deployments[router_key])
            record = app_record(
                view.routes[key], name, part.deployments[key], router, self._llm.apps.get(app)
            )
            methods = grpc_methods(agents.get(key, {}).values(), self.snapshot.apps.get(app))
            part.apps[app] = replace(record, grpc_methods=methods)
        return part


def _merge(parts: Iterable[Snapshot]) -> Snapshot:
    merged = Snapshot()
    for part in parts:
        merged.deployments |= part.deployments
        merged.replicas |= part.replicas
        merged.apps |= part.apps
    return merged
