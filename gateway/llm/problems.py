"""What an operator should know about the models on this cluster."""

from collections.abc import Iterator

from gateway.config.schema import Config
from gateway.control.records import Snapshot
from gateway.llm.catalog import ModelCatalog, RootCatalog


def problems(config: Config, table: Snapshot) -> list[str]:
    root = RootCatalog(table.apps, config)
    found: list[str] = []
    for app, catalog in root.apps.items():
        found += _of_application(app, catalog, config, table)
        found += _of_split(app, root, config, table)
    if not any(app.route in ("/", "/v1") for app in table.apps.values()):
        found += [
            f"{' and '.join(root.owners[id])} each have a model {id}, so requests for it at /v1 "
            "fail; rename one, or call it under its application's prefix."
            for id in root.duplicates
        ]
    return [*found, *_of_aliases(root, config)]


def _of_application(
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


def _of_split(app: str, root: RootCatalog, config: Config, table: Snapshot) -> Iterator[str]:
    for target in config.app(app).split.keys() & table.apps.keys():
        catalog = ModelCatalog(target, table.apps[target].llm, config)
        for id in root.apps[app].models:
            if not catalog.may_serve(id):
                yield f"{app} splits to {target}, which has no model {id}, so {app} keeps those."


def _of_aliases(root: RootCatalog, config: Config) -> Iterator[str]:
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
