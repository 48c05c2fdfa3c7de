"""Finds the models of a ray.serve.llm application in the controller's pickles, with no replica.

The pickles are only outlined. Loading them would import vLLM and torch, and run users' code.
"""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from .. import names

_INGRESS_PACKAGE = "ray.llm._internal.serve.core.ingress"
_STOCK_CLASS = f"{_INGRESS_PACKAGE}.ingress.OpenAiIngress"
_STOCK_BASES = {_STOCK_CLASS, "ray.serve._private.http_util.ASGIAppReplicaWrapper"}
_STOCK_ARGUMENTS = {"llm_deployments", "model_cards", "lora_paths"}
_OPEN_CORS = {
    "allow_origins": ["*"],
    "allow_credentials": True,
    "allow_methods": ["*"],
    "allow_headers": ["*"],
}
_SERVED_PATHS = {
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/models",
    "/v1/models/{model:path}",
}
_UNKNOWN_SERVER = (
    "the gateway does not know the class of its server {}, which `openai: gateway` would call "
    "as it does Ray's LLMServer"
)
_CARD_FIELDS = ("id", "object", "owned_by", "permission", "metadata")


class LlmModel(NamedTuple):
    id: str
    server: str  # the deployment
    has_adapters: bool
    card: dict[str, Any] | None  # its entry in /v1/models


class LlmApplication(NamedTuple):
    models: tuple[LlmModel, ...]
    customised: bool  # its ingress is not Ray's own
    error: str | None = None  # why it could not be read; it then counts as customised
    # Why it counts as customised though its ingress may be Ray's own, for the status.
    reason: str | None = None


class Placeholder:
    """Stands in for any object. A subclass stands in for one class or function, named `origin`."""

    origin: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Placeholder":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __call__(self, *arguments: Any) -> "Placeholder":
        return type(self)(*self.arguments, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def append(self, item: Any) -> None: ...

    def field(self, name: str) -> Any:
        """An attribute of a plain object or a pydantic model; None if it has none."""
        state = self.state if isinstance(self.state, dict) else {}
        return state.get("__dict__", state).get(name)


class Outline(pickle.Unpickler):
    """A pickle's structure, read without importing or running anything that it names."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._created: list[Placeholder] = []
        self.root: Any = self.load()

    def find_class(self, module: str, name: str) -> Any:
        def create(cls: type[Placeholder], *arguments: Any, **_keywords: Any) -> Placeholder:
            self._created.append(Placeholder.__new__(cls, *arguments))
            return self._created[-1]

        return type(name, (Placeholder,), {"origin": f"{module}.{name}", "__new__": create})

    def created_by(self, ending: str) -> Iterator[Placeholder]:
        """Each object created by a class or function whose full name ends like this."""
        return (made for made in self._created if made.origin.endswith(ending))


def describe(
    app: str,
    ingress: str,
    definition: bytes,
    keywords: Mapping[str, bytes],
    definitions: Mapping[str, bytes],
) -> LlmApplication:
    """`definition` is the ingress's pickled class.

    `keywords` and `definitions` hold each deployment's pickled arguments and class, by its name.
    """
    try:
        arguments = Outline(keywords[ingress]).root
        if "llm_deployments" not in arguments:
            return _read_direct_streaming(ingress, arguments)
        found = _read(app, arguments, definition, keywords)
        if not found.customised:
            for model in found.models:
                if not _is_known_server(Outline(definitions[model.server]).root):
                    reason = _UNKNOWN_SERVER.format(model.server)
                    return found._replace(customised=True, reason=reason)
        return found
    except Exception as error:
        reason = f"its models could not be read ({error!r})"
        return LlmApplication((), customised=True, error=repr(error), reason=reason)


def _read_direct_streaming(ingress: str, arguments: Mapping[str, Any]) -> LlmApplication:
    """The ingress is the model's server itself, or a router to applications of that kind."""
    configs = arguments.get("llm_configs") or [arguments["llm_config"]]
    models = tuple(
        LlmModel(_model_id(config), ingress, config.field("lora_config") is not None, None)
        for config in configs
    )
    return LlmApplication(models, customised=True, reason="it uses Ray's direct streaming")


def _model_id(config: Placeholder) -> str:
    loading = config.field("model_loading_config")
    model_id = loading["model_id"] if isinstance(loading, dict) else loading.field("model_id")
    if not isinstance(model_id, str):
        raise ValueError("one of its servers has no model id")
    return model_id


def _read(
    app: str, arguments: Mapping[str, Any], definition: bytes, keywords: Mapping[str, bytes]
) -> LlmApplication:
    handles = arguments["llm_deployments"]
    cards = arguments.get("model_cards", {})
    # Ray 2.55 passes a list, and its ingress asks each server for its id.
    named = handles.items() if isinstance(handles, dict) else [(None, h) for h in handles]
    models = []
    for model_id, handle in named:
        target = handle.arguments[-1]
        if target["app_name"] != app:
            raise ValueError(f"its ingress calls another application, {target['app_name']}")
        server = target["deployment_name"]
        config = Outline(keywords[server]).root.get("llm_config")
        if model_id is None:
            model_id = _model_id(config)
        has_adapters = model_id in arguments.get("lora_paths", ()) or (
            config is not None and config.field("lora_config") is not None
        )
        if not isinstance(model_id, str):
            raise ValueError(f"its server {server} has no model id")
        card = None
        if model_id in cards:
            card = {name: cards[model_id].field(name) for name in _CARD_FIELDS}
        models.append(LlmModel(model_id, server, has_adapters, card if _is_plain(card) else None))
    stock = arguments.keys() <= _STOCK_ARGUMENTS and _is_stock(Outline(definition))
    return LlmApplication(tuple(models), customised=not stock)


def _is_known_server(cls: Any) -> bool:
    """Whether a pickled class is one of Ray's servers, or visibly a subclass of one.

    A class that can be imported is pickled as its name alone, which hides its bases.
    """
    if cls.origin.endswith("._make_skeleton_class"):  # It is pickled by value.
        return any(map(_is_known_server, cls.arguments[2]))
    return names.is_llm_server(*cls.origin.rsplit(".", 1))


def _is_stock(ingress: Outline) -> bool:
    """Whether the ingress is Ray's own, with no base class, method, route or middleware added.

    Anything unfamiliar counts as the user's, because it may be an access check.
    """
    classes = list(ingress.created_by("._make_skeleton_class"))
    bases = [base for cls in classes for base in cls.arguments[2] if base not in classes]
    members = [
        m for s in ingress.created_by("._class_setstate") for m in s.arguments[1][0].values()
    ]
    routes = list(ingress.created_by("Route"))
    api_routes = [route for route in routes if route.origin == "fastapi.routing.APIRoute"]
    return (
        {base.origin for base in bases} == _STOCK_BASES
        and all(_origin(member).startswith(("ray.", "typing", "builtins")) for member in members)
        and all(_is_stock_middleware(layer) for layer in ingress.created_by(".Middleware"))
        and {route.field("path") for route in api_routes} >= _SERVED_PATHS
        and all(_origin(route.field("endpoint")).startswith(_STOCK_CLASS) for route in api_routes)
        and not any(route.field("dependencies") for route in api_routes)
        and all(_origin(r.field("endpoint")).startswith(("ray.", "fastapi.")) for r in routes)
        and not any(ingress.created_by(".Mount"))
    )


def _is_stock_middleware(layer: Placeholder) -> bool:
    name, options = _origin(layer.field("cls")), layer.field("kwargs")
    if name == "starlette.middleware.cors.CORSMiddleware":
        return bool(options == _OPEN_CORS)
    if name == "starlette.middleware.base.BaseHTTPMiddleware":
        name = _origin(options.get("dispatch"))
    return name.startswith(_INGRESS_PACKAGE)


def _origin(thing: Any) -> str:
    """The full name of what is pickled by name, and the module of a function pickled by value."""
    if isinstance(thing, Placeholder):
        if thing.origin.endswith("._make_function"):
            return str(thing.arguments[1].get("__name__"))
        if thing.origin in ("builtins.classmethod", "builtins.staticmethod"):
            return _origin(thing.arguments[0])
    return str(getattr(thing, "origin", "builtins"))


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
