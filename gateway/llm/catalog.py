"""The models of one application, and of all: those that the bridge found, and those configured."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.base.errors import Failure, Reason
from gateway.config.schema import Config
from gateway.control.records import AppRecord, LlmApp
from gateway.llm.errors import printable

_LONGEST_NAME = 1024


@dataclass(frozen=True, slots=True)
class ServedModel:
    id: str
    app: str
    server: str  # the deployment that gives the answer
    prefill: str | None = None  # the deployment that the gateway calls before it
    discovered: bool = False
    direct: bool = True  # or through the application's ingress
    has_adapters: bool = True  # a configured model's replicas decide that
    card: Mapping[str, Any] | None = None  # for the listing, unless only the ingress has it


class Catalog:
    models: Mapping[str, ServedModel]
    duplicates: Sequence[str]  # ids that name two models, and so none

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
        # Such an ingress may know more models, or other spellings, than the gateway does.
        self.defers = mode == "ingress" or (self.customised and mode == "auto")
        models = [
            ServedModel(
                model.id,
                app,
                model.server,
                discovered=True,
                direct=not self.defers,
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

    def may_serve(self, name: str) -> bool:
        """An ingress that stays in charge, and whose models nobody has named, may have any."""
        return self.find(name) is not None or (self.defers and not self.models)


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
    """A canary or a mirror has its source's models, and gets their requests through the source."""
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
    message = f"The model {printable(name[:_LONGEST_NAME])} does not exist."
    return Failure(Reason.NOT_FOUND, message, param="model")


def problems(config: Config, table: Any) -> list[str]:
    from gateway.llm import problems

    return problems.problems(config, table)
