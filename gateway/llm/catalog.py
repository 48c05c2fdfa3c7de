"""Which models there are, which of them may answer a request, and which deployments serve them.

An application's models are those that the bridge has discovered, and those in the configuration.
"""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gateway.base.errors import Failure, Reason
from gateway.base.request import Caller, Request
from gateway.config.schema import Config
from gateway.control.records import AppRecord, LlmApp, Snapshot
from gateway.llm.apis import APIS, Api
from gateway.llm.errors import safe_text
from gateway.proxy.table import AppEntry, Table
from gateway.routing.pool import Pool
from gateway.routing.ring import stable_hash

FIRST_ITEM_SECONDS = 600.0
_LONGEST_NAME = 1024

Aliases = Mapping[str, list[str] | dict[str, float]]


@dataclass(frozen=True, slots=True)
class ServedModel:
    id: str
    app: str
    server: str  # the deployment that gives the answer
    prefill: str | None = None  # the deployment that the gateway calls before it
    discovered: bool = False
    direct: bool = True  # False if requests go through the application's ingress
    has_adapters: bool = True  # for a configured model, only its replicas know
    card: Mapping[str, Any] | None = None  # for the listing, unless only the ingress has it


class Catalog:
    models: Mapping[str, ServedModel]
    duplicates: Sequence[str]  # ids that two models have; requests for them fail

    def find(self, name: str) -> ServedModel | None:
        """`name` may be `base:adapter`."""
        if model := self.models.get(name):
            return model
        is_valid = len(name) <= _LONGEST_NAME and name.isprintable() and not name.endswith(":")
        base = name if is_valid else ""
        while base := base.rpartition(":")[0]:
            if model := self.models.get(base):
                return model if model.has_adapters else None
        return None


class ModelCatalog(Catalog):
    """One application's models."""

    def __init__(self, app: str, found: LlmApp | None, config: Config) -> None:
        mode = config.app(app).openai
        self.discovered = found is not None
        self.customised = bool(found and found.customised)
        # Whether requests go through the ingress, which may know more models than the gateway.
        self.uses_ingress = mode == "ingress" or (self.customised and mode == "auto")
        models = [
            ServedModel(
                model.id,
                app,
                model.server,
                discovered=True,
                direct=not self.uses_ingress,
                has_adapters=model.has_adapters,
                card=model.card,
            )
            for model in (found.models if found else ())
        ]
        models += [
            ServedModel(
                model.id,
                app,
                str(model.server or model.decode),
                model.prefill,
                direct=mode != "ingress",
                card=plain_card(model.id),
            )
            for model in config.models
            if model.app == app
        ]
        self.models = {model.id: model for model in models}
        self.duplicates = [id for id, count in Counter(m.id for m in models).items() if count > 1]

    def may_serve(self, name: Any) -> bool:
        """An ingress whose models are neither discovered nor configured may have any model."""
        if not isinstance(name, str):
            return self.uses_ingress
        return self.find(name) is not None or (self.uses_ingress and not self.models)


class RootCatalog(Catalog):
    """Every application's models."""

    def __init__(self, apps: Mapping[str, AppRecord], config: Config) -> None:
        configured = {model.app for model in config.models}
        self.apps = {
            name: ModelCatalog(name, record.llm, config)
            for name, record in sorted(apps.items())
            if record.llm is not None or name in configured
        }
        owners = defaultdict[str, list[str]](list)
        for name, catalog in self.apps.items():
            for id in catalog.models:
                owners[id].append(name)
        self.owners = {id: _sources(names, config) for id, names in owners.items()}
        self.models = {id: self.apps[names[0]].models[id] for id, names in self.owners.items()}
        self.duplicates = [id for id, names in self.owners.items() if len(names) > 1]


def _sources(apps: list[str], config: Config) -> list[str]:
    """Leaves out the targets of splits and mirrors, which get requests through their source."""
    targets = {
        target
        for app in apps
        for target in (*config.app(app).split, *config.app(app).mirror)
        if target != app
    }
    return [app for app in apps if app not in targets] or apps


def plain_card(model_id: str) -> dict[str, Any]:
    return {"id": model_id, "object": "model", "created": 0, "owned_by": "organization-owner"}


def unknown_model(name: str) -> Failure:
    message = f"The model {safe_text(name[:_LONGEST_NAME])} does not exist."
    return Failure(Reason.NOT_FOUND, message, param="model")


def forbidden_model(caller: Caller, name: str) -> Failure:
    message = f"{caller.title} may not use the model {safe_text(name[:_LONGEST_NAME])}."
    return Failure(Reason.FORBIDDEN, message, param="model")


class Choice(NamedTuple):
    name: str  # with any adapter
    model: ServedModel


class Chooser:
    """Resolves a model's name or an alias for one request, within its caller's rights.

    An alias that is a list gives its models in order. An alias that is a map gives one model, drawn
    by the shares. Models that the caller may not use are left out first.
    """

    def __init__(
        self,
        catalog: Catalog,
        aliases: Aliases,
        request: Request,
        is_open: Callable[[ServedModel], bool] = lambda _: True,
    ) -> None:
        """`is_open` says whether the request may enter a model's application."""
        self._catalog = catalog
        self._aliases = aliases
        self._request = request
        self._is_open = is_open

    def choose(self, name: Any) -> list[Choice] | Failure:
        """The models to try, in order, for a request's `model` field. The list is never empty."""
        if name is None:
            ids = [id for id in self._catalog.models if self._choice(id)]
            if len(ids) != 1:
                # Only the listing knows which names this caller may see.
                message = "The request must name a model. GET /v1/models lists them."
                return Failure(Reason.BAD_REQUEST, message, param="model")
            choices = [Choice(ids[0], self._catalog.models[ids[0]])]
        elif not isinstance(name, str):
            message = "The request's model must be a string."
            return Failure(Reason.BAD_REQUEST, message, param="model")
        elif not (choices := self._named(name)):
            return self._refusal(name)
        duplicates = self._catalog.duplicates
        if not (choices := [choice for choice in choices if choice.model.id not in duplicates]):
            return Failure(Reason.HANDLER_FAILED, "Two models have the id that this request needs.")
        if len(choices) > 1 and isinstance(shares := self._aliases[name], dict):
            return [self._draw(name, shares, choices)]
        return choices

    def usable_aliases(self) -> list[str]:
        return [alias for alias in self._aliases if self._members(alias)]

    def may_use(self, name: str) -> bool:
        """The right to a model covers its adapters."""
        caller = self._request.caller
        if caller is None or caller.may_use_model(name):
            return True
        model = self._catalog.find(name)
        return model is not None and caller.may_use_model(model.id)

    def _named(self, name: str) -> list[Choice]:
        if name in self._aliases and any(map(self._catalog.find, self._aliases[name])):
            return self._members(name)
        choice = self._choice(name)
        return [choice] if choice else []

    def _members(self, alias: str) -> list[Choice]:
        names = self._aliases[alias] if self.may_use(alias) else []
        if isinstance(names, dict):
            names = sorted(name for name, share in names.items() if share)
        return list(filter(None, map(self._choice, names)))

    def _choice(self, name: str) -> Choice | None:
        model = self._catalog.find(name)
        if model and self.may_use(name) and self._is_open(model):
            return Choice(name, model)
        return None

    def _refusal(self, name: str) -> Failure:
        """The answer must not reveal whether a model that is closed to the caller exists."""
        caller, members = self._request.caller, self._aliases.get(name, [name])
        if caller is None or (self.may_use(name) and any(map(self.may_use, members))):
            return unknown_model(name)
        return forbidden_model(caller, name)

    def _draw(self, alias: str, shares: Mapping[str, float], choices: list[Choice]) -> Choice:
        """A session always draws the same model, in every gateway."""
        session = self._request.session_id
        key = f"alias {alias} {session}".encode(errors="replace")
        point = stable_hash(key) / 2**32 if session else random.random()
        ends = list(itertools.accumulate(shares[choice.name] for choice in choices))
        return choices[sum(point * ends[-1] >= end for end in ends[:-1])]


class ModelServers:
    """The deployments behind one application's models, as the table has them now."""

    def __init__(self, app: AppEntry, config: Config, table: Table) -> None:
        self.catalog = ModelCatalog(app.name, app.record.llm, config)
        self.aliases = config.llm.aliases
        self.keep_alive = config.llm.keep_alive
        timeout = app.record.llm.timeout if app.record.llm else None
        self.first_item_seconds = FIRST_ITEM_SECONDS if timeout is None else timeout
        self._app = app.name
        self._has_own_balance = config.app(app.name).balance is not None
        self._pools = table.pools
        self._deployments = table.deployments
        self._in_clusters = table.pools_in_clusters
        self._templates = app.templates
        self.apis = {path: self._own_version(api) for path, api in APIS.items()}

    def pool(self, deployment: str) -> Pool | Failure:
        record = self._deployments.get((self._app, deployment))
        if why := "it is not deployed" if record is None else record.fallback:
            message = f"The deployment {deployment} is unavailable, because {why}."
            return Failure(Reason.UNAVAILABLE, message, retry_after=1)
        return self._pools[self._app, deployment]

    def needs_ingress(self, model: ServedModel) -> bool:
        """Ray's ingress can reach a server that the link cannot, as one with a custom router."""
        if not model.direct or not model.discovered:
            return not model.direct
        if isinstance(self.pool(model.server), Failure):
            return True
        record = self._deployments[self._app, model.server]
        return record.router_difference is not None and not self._has_own_balance

    def is_down(self, model: ServedModel) -> bool:
        """Whether it has no replica, and does not scale up from zero either."""
        for name in filter(None, (model.server, model.prefill)):
            record = self._deployments.get((self._app, name))
            if record is None or record.fallback or record.scales_to_zero:
                continue
            if not any(map(Pool.has_usable_replica, self._in_clusters((self._app, name)))):
                return True
        return False

    def balances_by_prefix(self, model: ServedModel) -> bool:
        pools = (self._pools.get((self._app, n)) for n in (model.server, model.prefill) if n)
        return any(pool and pool.balance == "prefix" for pool in pools)

    def loaded_adapters(self, model: ServedModel) -> list[str]:
        pools = self._in_clusters((self._app, model.server))
        held = {name for pool in pools for r in pool.replicas.values() for name in r.models}
        return sorted(name for name in held if name.startswith(model.id + ":"))

    def ingress_route(self, method: str, path: str) -> str | None:
        """The ingress's own route template for this path, if Serve knows of one."""
        return self._templates.match(method, path) if self._templates else None

    def _own_version(self, api: Api) -> Api:
        """An API is not translated if the ingress serves it itself."""
        catalog, route = self.catalog, self.ingress_route("POST", api.path)
        # A server that is not Ray's may have routes that Serve cannot see.
        may_have = route or not self._templates
        is_foreign = catalog.uses_ingress and not catalog.discovered
        if api.translation is not None and (route == api.path or (is_foreign and may_have)):
            return replace(api, translation=None, ingress_only=True)
        return api


def problems(config: Config, table: Snapshot) -> list[str]:
    """What an operator should know about the models on this cluster."""
    root = RootCatalog(table.apps, config)
    found: list[str] = []
    for app, catalog in root.apps.items():
        found += _problems_of_application(app, catalog, config, table)
        found += _problems_of_split(app, root, config, table)
    if not any(app.route in ("/", "/v1") for app in table.apps.values()):
        found += [
            f"{' and '.join(root.owners[id])} each have a model {id}, so requests for it at /v1 "
            "fail; rename one, or call it under its application's prefix."
            for id in root.duplicates
        ]
    return [*found, *_problems_of_aliases(root, config)]


def _problems_of_application(
    app: str, catalog: ModelCatalog, config: Config, table: Snapshot
) -> Iterator[str]:
    for id in catalog.duplicates:
        yield f"Two models of {app} have the id {id}, so requests for it fail; rename one."
    if catalog.customised and config.app(app).openai == "auto":
        finding = f"{app} has a customised OpenAI ingress, so its requests go through that"
        if (found := table.apps[app].llm) and found.reason:
            finding = f"{app} goes through its ingress, because {found.reason}"
        yield f"{finding}; set `openai: gateway` to bypass it, or `openai: ingress` to keep it."
    for model in catalog.models.values():
        for name in filter(None, (model.prefill, model.server) if model.direct else ()):
            deployment = table.deployments.get((app, name))
            if deployment is None:
                yield f"The model {model.id} needs {name}, which {app} does not have."
            elif why := deployment.fallback:
                fate = "goes through the ingress" if model.discovered else "is unavailable"
                yield f"The model {model.id} of {app} {fate}, because {why}."
            elif deployment.router_difference and model.discovered and not config.app(app).balance:
                yield (
                    f"The model {model.id} of {app} goes through the ingress, because "
                    f"{deployment.router_difference}; set `balance` to bypass that router."
                )


def _problems_of_split(
    app: str, root: RootCatalog, config: Config, table: Snapshot
) -> Iterator[str]:
    for target in config.app(app).split.keys() & table.apps.keys():
        catalog = ModelCatalog(target, table.apps[target].llm, config)
        for id in root.apps[app].models:
            if not catalog.may_serve(id):
                yield f"{app} splits to {target}, which has no model {id}, so {app} keeps those."


def _problems_of_aliases(root: RootCatalog, config: Config) -> Iterator[str]:
    for alias, names in config.llm.aliases.items():
        for name in names:
            if root.find(name) is None:
                yield f"The alias {alias} names {name}, but the cluster has no such model."
        if alias in root.models and alias not in names:
            yield f"The alias {alias} hides the model of the same name."
        reachable = {"*", *names, *(model.id for model in map(root.find, names) if model)}
        for key in config.keys:
            if key.models and alias in key.models and reachable.isdisjoint(key.models):
                yield f"The key {key.name} may use the alias {alias}, but none of its models."
