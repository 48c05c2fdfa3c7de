"""The two ways to deploy, as `serve run` has them: an application, and a configuration file."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
import pydantic.v1
from pydantic_core import InitErrorDetails, PydanticCustomError
from ray import serve
from ray.serve._private import api as serve_api
from ray.serve.config import ProxyLocation, gRPCOptions
from ray.serve.schema import ServeDeploySchema

# Arguments of `serve_start`, and the fields that hold them. Older releases lack some fields.
_OPTIONAL_FIELDS = {
    "global_logging_config": "logging_config",
    "global_tracing_config": "tracing_config",
    "controller_options": "controller_options",
}


class Application:
    def __init__(
        self, application_or_builder: object, arguments: Mapping[str, str] | None = None
    ) -> None:
        """Raises `TypeError` or `ValueError` if it is neither."""
        self._application = serve_api.call_user_app_builder_with_args_if_necessary(
            application_or_builder, dict(arguments or {})
        )

    def run(self, name: str = "default", route_prefix: str = "/") -> None:
        """Returns once it is running."""
        serve.run(self._application, name=name, route_prefix=route_prefix)


class ServeConfig:
    def __init__(self, document: object) -> None:
        """`document` is a parsed Serve configuration file. Raises `pydantic.ValidationError`."""
        self._schema: Any = _validate(document)
        self.app_names: list[str] = [app.name for app in self._schema.applications]

    def submit(self, default_host: str, choose_port: Callable[[int], int]) -> None:
        """Start Serve and hand it the applications, without waiting for them.

        `choose_port` gets each proxy port that the file asks for, and returns the one to use.
        """
        schema = self._schema
        http, grpc = dict(schema.http_options), dict(schema.grpc_options)
        if "host" not in _fields_set(schema.http_options):
            http["host"] = default_host
        for options in (http, grpc):
            options["port"] = choose_port(options["port"])
        optional = {
            argument: value
            for argument, name in _OPTIONAL_FIELDS.items()
            if (value := getattr(schema, name, None)) is not None
        }
        if "proxy_location" in inspect.signature(serve_api.serve_start).parameters:
            optional["proxy_location"] = schema.proxy_location
        else:  # It would take the argument, and ignore it.
            http["location"] = ProxyLocation._to_deployment_mode(schema.proxy_location)
        client = serve_api.serve_start(
            http_options=http, grpc_options=gRPCOptions(**grpc), **optional
        )
        client.deploy_apps(schema)


def _validate(document: object) -> Any:
    if issubclass(ServeDeploySchema, pydantic.BaseModel):
        return ServeDeploySchema.model_validate(document)
    try:
        return ServeDeploySchema.parse_obj(document)
    except pydantic.v1.ValidationError as error:
        problems = [
            InitErrorDetails(
                type=PydanticCustomError("invalid", "{text}", {"text": problem["msg"]}),
                loc=problem["loc"],
                input=document,
            )
            for problem in error.errors()
        ]
        raise pydantic.ValidationError.from_exception_data("ServeDeploySchema", problems) from None


def _fields_set(model: Any) -> set[str]:
    return model.model_fields_set if isinstance(model, pydantic.BaseModel) else model.__fields_set__
