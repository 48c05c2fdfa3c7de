"""Deploys what `gateway run` was given: an import path, or a Serve configuration file."""

import importlib
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pydantic
import yaml
from ray import serve
from ray.serve._private import api as serve_api
from ray.serve.config import gRPCOptions
from ray.serve.schema import ServeDeploySchema

from gateway import addresses
from gateway.errors import UserError

logger = logging.getLogger(__name__)


def prepare(target: str, taken_ports: Collection[int]) -> Callable[[], None]:
    """Check `target` before a cluster is started for it. The result deploys it."""
    if target.endswith((".yaml", ".yml")):
        config = _read_config(Path(target))
        return lambda: _deploy_config(config, taken_ports)
    application = _import(target)
    return lambda: _deploy_application(target, application)


def _read_config(path: Path) -> Any:
    try:
        return ServeDeploySchema.model_validate(yaml.safe_load(path.read_bytes()))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UserError(
            f"{path} is not a Serve configuration ({place}: {first['msg']}); the gateway's own "
            "file goes after --config."
        ) from None


def _import(target: str) -> Any:
    module, _, name = target.rpartition(":" if ":" in target else ".")
    try:
        found = getattr(importlib.import_module(module), name)
        return serve_api.call_user_app_builder_with_args_if_necessary(found, {})
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot load {target} ({error}); name a Serve application as MODULE:VARIABLE."
        ) from None


def _deploy_application(target: str, application: Any) -> None:
    # Serve's proxy stays on for the fallback, out of the gateway's way.
    serve.start(http_options={"host": "127.0.0.1", "port": addresses.free_port()})
    try:
        serve.run(application)
    except RuntimeError as error:
        raise UserError(f"{target} failed to deploy: {error}") from None


def _deploy_config(config: Any, taken_ports: Collection[int]) -> None:
    http, grpc = config.http_options.model_dump(), config.grpc_options.model_dump()
    if "host" not in config.http_options.model_fields_set:
        http["host"] = "127.0.0.1"
    for options in (http, grpc):
        if options["port"] in taken_ports:
            options["port"] = addresses.free_port()
    others = {
        argument: value
        for argument, name in (
            ("global_logging_config", "logging_config"),
            ("global_tracing_config", "tracing_config"),
            ("controller_options", "controller_options"),
        )
        if (value := getattr(config, name, None)) is not None
    }
    client = serve_api.serve_start(
        http_options=http,
        grpc_options=gRPCOptions(**grpc),
        proxy_location=config.proxy_location,
        **others,
    )
    client.deploy_apps(config)
