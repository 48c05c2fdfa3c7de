"""Which models there are, which of them may answer a request, and which deployments serve them.

An application's models are those that the bridge has discovered, and those in the configuration.
"""

import itertools
import os
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from gateway.base.errors import Failure, Reason
from gateway.base.request import Caller, Request
from gateway.config.schema import Config, is_remote_http
from gateway.control.records import AppRecord, Snapshot
from gateway.llm.apis import APIS, CHAT, Api
from gateway.llm.errors import safe_text
from gateway.proxy.router import fallback_reason
from gateway.proxy.table import AppEntry, Table, Templates
from gateway.routing.pool import Pool
from gateway.routing.ring import stable_hash

if TYPE_CHECKING:
    from gateway.llm.url import UrlServer

FIRST_ITEM_SECONDS = 600.0
# No replica ever has this many requests. Ray's model servers take a billion.
_ENDLESS_SLOTS = 10_000
_LONGEST_NAME = 1024

Aliases = Mapping[str, list[str] | dict[str, float]]
UrlModels = Mapping[tuple[str, str], "UrlServer"]  # by application and id


@dataclass(frozen=True, slots=True)
class ServedModel:
    id: str
    app: str
    server: str  # the deployment that gives the answer; empty for a model at a URL
    prefill: str | None = None  # the deployment that the gateway calls before it
    discovered: bool = False
    direct: bool = True  # False if requests go through the application's ingress
    has_adapters: bool = True  # for a configured model, only its replicas know
    card: Mapping[str, Any] | None = None  # for the listing, unless only the ingress has it

    @property
    def is_url(self) -> bool:
        return not self.server

    @property
    def deployments(self) -> Iterator[str]:
        return filter(None, (self.prefill, self.server))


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

    def __init__(self, app: str, record: AppRecord | None, config: Config) -> None:
        """An application that no cluster has is left with its models at URLs."""
        mode, found = (config.app(app).openai, record.llm) if record else ("auto", None)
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
                model.server or model.decode or "",
                model.prefill,
                direct=mode != "ingress" or bool(model.url),
                has_adapters=not model.url,
                card=plain_card(model.id),
            )
            for model in config.models
            if model.app == app and (record or model.url)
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
            name: ModelCatalog(name, apps.get(name), config)
            for name in sorted({*apps, *config.url_apps})
            if name in configured or apps[name].llm is not None
        }
        owners = defaultdict[str, list[str]](list)
        for name, catalog in self.apps.items():
            for id in catalog.models:
                owners[id].append(name)
        # A router application only passes requests on to the model's own application.
        routers = {name for name, record in apps.items() if record.is_router}
        for id, names in owners.items():
            owners[id] = [name for name in names if name not in routers] or names
        self.owners = {id: _sources(names, config) for id, names in owners.items()}
        for name, catalog in self.apps.items():
            if name in apps and apps[name].route == "/":
                # The root is this application's own prefix, so here its ids mean its models.
                self.owners |= {id: [name] for id in catalog.models}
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
        self.is_restricted = request.caller is not None and request.caller.models is not None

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

    def __init__(self, app: AppEntry, config: Config, table: Table, urls: UrlModels) -> None:
        self.catalog = ModelCatalog(
            app.name, app.record if app.name in table.apps else None, config
        )
        self.knows_routes = app.templates is not None  # of its ingress
        self.has_own_balance = config.app(app.name).balance is not None
        self.aliases = config.llm.aliases
        self.keep_alive = config.llm.keep_alive
        timeout = app.record.llm.timeout if app.record.llm else None
        self.first_item_seconds = FIRST_ITEM_SECONDS if timeout is None else timeout
        self._app, self._templates = app.name, app.templates
        self._table, self._urls = table, urls
        self._apis = {path: self._own_version(api) for path, api in APIS.items()}

    def api(self, path: str, name: Any) -> Api:
        """How this route is served for the model `name`. One at a URL never passes the ingress."""
        model = self.catalog.find(name) if isinstance(name, str) else None
        return APIS[path] if model and model.is_url else self._apis[path]

    def url_server(self, model: ServedModel) -> "UrlServer":
        return self._urls[self._app, model.id]

    def pool(self, deployment: str) -> Pool | Failure:
        record = self._table.deployments.get((self._app, deployment))
        why = record.fallback if record else "it is not deployed"
        if why:
            message = f"The deployment {deployment} is unavailable, because {why}."
            return Failure(Reason.UNAVAILABLE, message, retry_after=1)
        return self._table.pools[self._app, deployment]

    def needs_ingress(self, model: ServedModel) -> bool:
        """Ray's ingress can reach a server that the link cannot, as one with a custom router."""
        if not model.direct:
            return True
        if not model.discovered:
            return False
        if isinstance(self.pool(model.server), Failure):
            return True
        record = self._table.deployments[self._app, model.server]
        return record.router_difference is not None and not self.has_own_balance

    def is_down(self, model: ServedModel) -> bool:
        """Whether it has no replica, and does not scale up from zero either."""
        for name in model.deployments:
            record = self._table.deployments.get((self._app, name))
            if record is None or record.fallback or record.scales_to_zero:
                continue
            pools = self._table.pools_in_clusters((self._app, name))
            if not any(map(Pool.has_usable_replica, pools)):
                return True
        return False

    def balances_by_prefix(self, model: ServedModel) -> bool:
        if model.is_url:
            return self.url_server(model).pool.balance == "prefix"
        pools = (self._table.pools.get((self._app, name)) for name in model.deployments)
        return any(pool and pool.balance == "prefix" for pool in pools)

    def loaded_adapters(self, model: ServedModel) -> list[str]:
        pools = self._table.pools_in_clusters((self._app, model.server))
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
        found += _problems_of_queue(app, catalog, config, table)
    if holder := _holder_of_root(root, config, table):
        if others := sorted(id for id, model in root.models.items() if model.app != holder):
            found.append(
                f"{holder} serves /v1 itself, so {', '.join(others[:5])} cannot be called there, "
                f"and neither can aliases that lead to other applications; move {holder} to "
                "another route prefix."
            )
    else:
        found += [
            f"{' and '.join(root.owners[id])} each have a model {id}, so requests for it at /v1 "
            "fail; rename one, or call it under its application's prefix."
            for id in root.duplicates
        ]
    return [*found, *_problems_of_aliases(root, config), *_problems_of_urls(config)]


def keeps_route(catalog: ModelCatalog | None, templates: Templates | None, path: str) -> bool:
    """Whether an application at / serves this route of the model APIs in place of the root."""
    if catalog is not None and catalog.uses_ingress:
        return True
    api = APIS.get(path)
    if templates is None:
        # Nobody knows what it answers, and outside /v1 a path may well be one of its own.
        return not path.startswith("/v1/") and (catalog is None or bool(api and api.is_ambiguous))
    # With models, its routes are the gateway's to serve in any case.
    if catalog is not None and (catalog.discovered or not (api and api.is_ambiguous)):
        return False
    template = templates.match("POST" if api else "GET", path)
    # A route that takes any path at all is for the application's pages.
    return template is not None and template.split("/")[1] == path.split("/")[1]


def _holder_of_root(root: RootCatalog, config: Config, table: Snapshot) -> str | None:
    for name, app in table.apps.items():
        if app.route == "/v1":
            return name
        if app.route == "/":
            templates = Templates(app.patterns) if app.patterns else None
            catalog = ModelCatalog(name, app, config)
            has_models = name in root.apps or catalog.uses_ingress
            if keeps_route(catalog if has_models else None, templates, CHAT.path):
                return name
    return None


def _problems_of_queue(
    app: str, catalog: ModelCatalog, config: Config, table: Snapshot
) -> Iterator[str]:
    """Priorities and turns order the gateway's queue, which forms only while replicas are full."""
    callers = (*config.keys, *config.jwt)
    priorities = {rights.priority for rights in callers if {app, "*"} & {*rights.apps}}
    settings, record = config.app(app), table.apps.get(app)
    if record is None or table.options is None:
        return
    if fallback_reason(app, record, table.options, config):
        if len(priorities) > 1 or settings.max_per_replica:
            yield (
                f"Priorities and max_per_replica have no effect on {app}, because its requests go "
                "through Serve's proxy."
            )
    elif len(priorities) > 1 and not settings.max_per_replica:
        used = {(app, m.server if m.direct else record.ingress) for m in catalog.models.values()}
        replicas = (r for r in table.replicas.values() if r.deployment in used)
        if (slots := max((r.capacity for r in replicas), default=0)) >= _ENDLESS_SLOTS:
            yield (
                f"Priorities have no effect on {app}, because each replica takes {slots:,} "
                f"requests and no queue forms; set `apps.{app}.max_per_replica` to what one can "
                "run at once."
            )


def _problems_of_urls(config: Config) -> Iterator[str]:
    for model in config.models:
        if not model.secret_env:
            continue
        if not os.environ.get(model.secret_env, "").strip():
            yield f"The model {model.id} is unavailable, because {model.secret_env} is not set."
        if any(map(is_remote_http, model.url or ())):
            yield f"The key of the model {model.id} travels unencrypted; use an https:// URL."


def _problems_of_application(
    app: str, catalog: ModelCatalog, config: Config, table: Snapshot
) -> Iterator[str]:
    for id in catalog.duplicates:
        yield f"Two models of {app} have the id {id}, so requests for it fail; rename one."
    record = table.apps.get(app)  # It may have only models at URLs, and be in no cluster.
    # With direct streaming, the ingress is the model's own server.
    is_direct = record and record.ingress_router and not record.fallback
    if catalog.customised and config.app(app).openai == "auto" and not is_direct:
        finding = f"{app} has a customised OpenAI ingress, so its requests go through that"
        if (found := table.apps[app].llm) and found.reason:
            finding = f"{app} goes through its ingress, because {found.reason}"
        yield f"{finding}; set `openai: gateway` to bypass it, or `openai: ingress` to keep it."
    for model in catalog.models.values():
        for name in model.deployments if model.direct else ():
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
        catalog = ModelCatalog(target, table.apps[target], config)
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
