"""The two ways to deploy, as `serve run` has them: an application, and a configuration file."""

from collections.abc import Callable
from typing import Any

from ray import serve
from ray.serve._private import api as serve_api
from ray.serve.config import gRPCOptions
from ray.serve.schema import ServeDeploySchema

# Arguments of `serve_start`, and the fields that hold them. Older releases lack some fields.
_OPTIONAL_FIELDS = {
    "global_logging_config": "logging_config",
    "global_tracing_config": "tracing_config",
    "controller_options": "controller_options",
}


class Application:
    def __init__(self, application_or_builder: object) -> None:
        """Raises `TypeError` or `ValueError` if it is neither."""
        self._application = serve_api.call_user_app_builder_with_args_if_necessary(
            application_or_builder, {}
        )

    def run(self) -> None:
        """Returns once it is running."""
        serve.run(self._application)


class ServeConfig:
    def __init__(self, document: object) -> None:
        """`document` is a parsed Serve configuration file. Raises `pydantic.ValidationError`."""
        self._schema: Any = ServeDeploySchema.model_validate(document)
        self.app_names: list[str] = [app.name for app in self._schema.applications]

    def submit(self, default_host: str, choose_port: Callable[[int], int]) -> None:
        """Start Serve and hand it the applications, without waiting for them.

        `choose_port` gets each proxy port that the file asks for, and returns the one to use.
        """
        schema = self._schema
        http, grpc = schema.http_options.model_dump(), schema.grpc_options.model_dump()
        if "host" not in schema.http_options.model_fields_set:
            http["host"] = default_host
        for options in (http, grpc):
            options["port"] = choose_port(options["port"])
        optional = {
            argument: value
            for argument, name in _OPTIONAL_FIELDS.items()
            if (value := getattr(schema, name, None)) is not None
        }
        client = serve_api.serve_start(
            http_options=http,
            grpc_options=gRPCOptions(**grpc),
            proxy_location=schema.proxy_location,
            **optional,
        )
        client.deploy_apps(schema)
