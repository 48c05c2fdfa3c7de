"""One application's models: those that the bridge found, and those in the configuration."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gateway.base.errors import Failure, Reason
from gateway.config.schema import Config
from gateway.control.records import LlmApp
from gateway.control.snapshot import Snapshot

_LONGEST_NAME = 1024


@dataclass(frozen=True, slots=True)
class ServedModel:
    id: str
    server: str  # the deployment that gives the answer
    prefill: str | None = None  # the deployment that the gateway calls before it
    discovered: bool = False
    direct: bool = True  # or through the application's ingress
    has_adapters: bool = True  # a configured model's replicas decide that
    card: Mapping[str, Any] | None = None  # for the listing, unless only the ingress has it


class ModelCatalog:
    def __init__(self, app: str, found: LlmApp | None, config: Config) -> None:
        mode = config.app(app).openai
        self.discovered = found is not None
        self.customised = bool(found and found.customised)
        # Such an ingress may know more models, or other spellings, than the gateway does.
        self.defers = mode == "ingress" or (self.customised and mode == "auto")
        models = [
            ServedModel(
                model.id,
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

    def find(self, name: Any) -> ServedModel | Failure:
        """The model for a request's `model` field, which may be `base:adapter`."""
        if name is None:
            if len(self.models) != 1:
                message = f"The request must name a model: {', '.join(self.models)}."
                return Failure(Reason.BAD_REQUEST, message)
            (name,) = self.models
        if not isinstance(name, str):
            return Failure(Reason.BAD_REQUEST, "The request's model must be a string.")
        model = self.models.get(name) or self._base_of(name)
        if model is None:
            return unknown_model(name)
        if model.id in self.duplicates:
            return Failure(Reason.HANDLER_FAILED, f"Two models have the id {model.id}.")
        return model

    def _base_of(self, name: str) -> ServedModel | None:
        base = name if len(name) <= _LONGEST_NAME and not name.endswith(":") else ""
        while base := base.rpartition(":")[0]:
            if model := self.models.get(base):
                return model if model.has_adapters else None
        return None


def plain_card(model_id: str) -> dict[str, Any]:
    return {"id": model_id, "object": "model", "created": 0, "owned_by": "organization-owner"}


def unknown_model(name: str) -> Failure:
    return Failure(Reason.NOT_FOUND, f"The model {name[:_LONGEST_NAME]} does not exist.")


def problems(config: Config, table: Snapshot) -> list[str]:
    """What an operator should know about the models on this cluster."""
    found = []
    configured = {model.app for model in config.models}
    for app, record in table.apps.items():
        if record.llm is None and app not in configured:
            continue
        catalog = ModelCatalog(app, record.llm, config)
        found += [
            f"Two models of {app} have the id {id}, so requests for it fail; rename one."
            for id in catalog.duplicates
        ]
        if catalog.customised and config.app(app).openai == "auto":
            found.append(
                f"{app} has a customised OpenAI ingress, so its requests go through that; "
                "set `openai: gateway` to bypass it, or `openai: ingress` to keep it."
            )
        for model in catalog.models.values():
            for name in filter(None, (model.prefill, model.server) if model.direct else ()):
                deployment = table.deployments.get((app, name))
                if deployment is None:
                    found.append(f"The model {model.id} needs {name}, which {app} does not have.")
                elif why := deployment.fallback:
                    fate = "goes through the ingress" if model.discovered else "is unavailable"
                    found.append(f"The model {model.id} of {app} {fate}, because {why}.")
    return found
