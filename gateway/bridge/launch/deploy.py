"""Deploys what `gateway run` was given: an import path, or a Serve configuration file."""

import importlib
import logging
import sys
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pydantic
import yaml
from ray import serve
from ray.serve.exceptions import RayServeException

from gateway.base import addresses
from gateway.base.errors import UserError
from gateway.ray_compat.controller import serve_is_running
from gateway.ray_compat.deploy import Application, ServeConfig

logger = logging.getLogger(__name__)


def prepare(target: str, taken_ports: Collection[int]) -> Callable[[], None]:
    """Check `target` before a cluster is started for it. The result deploys it."""
    if target.endswith((".yaml", ".yml")):
        config = _read_config(Path(target))
        return lambda: _deploy_config(config, taken_ports)
    application = _import(target)
    return lambda: _deploy_application(target, application)


def _read_config(path: Path) -> ServeConfig:
    try:
        return ServeConfig(yaml.safe_load(path.read_bytes()))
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


def _import(target: str) -> Application:
    module_name, _, name = target.rpartition(":" if ":" in target else ".")
    remedy = "name a Serve application as MODULE:VARIABLE, from the folder that holds the module"
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise UserError(f"Cannot load {target}; {remedy}.")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if f"{module_name}.".startswith(f"{missing}."):
            raise UserError(f"Cannot load {target} ({error}); {remedy}.") from None
        traceback.print_exc()
        raise UserError(f"Cannot import {module_name}; correct the error above.") from None
    try:
        return Application(getattr(module, name))
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"Cannot load {target} ({str(error).rstrip('.')}); {remedy}.") from None


def _deploy_application(target: str, application: Application) -> None:
    logger.info("Deploying %s.", target)
    if not serve_is_running():
        # Serve's proxy stays on for the fallback, on a port that the gateway does not use.
        serve.start(http_options={"host": "127.0.0.1", "port": addresses.free_port()})
    try:
        application.run()
    except (RuntimeError, RayServeException) as error:
        raise _failure(target, str(error), serve.status().applications.get("default")) from None


def _deploy_config(config: ServeConfig, taken_ports: Collection[int]) -> None:
    logger.info("Deploying %s.", ", ".join(config.app_names))
    config.submit("127.0.0.1", lambda port: addresses.free_port() if port in taken_ports else port)
    _wait_until_running(set(config.app_names))


def _wait_until_running(names: set[str]) -> None:
    while names:
        time.sleep(0.2)
        for name, overview in serve.status().applications.items():
            if name in names and overview.status == "DEPLOY_FAILED":
                raise _failure(name, overview.message, overview)
            if overview.status == "RUNNING":
                names.discard(name)


def _failure(name: str, summary: str, overview: Any) -> UserError:
    """A deployment's status holds its constructor's traceback."""
    deployments = overview.deployments.values() if overview else ()
    for text in filter(None, [summary, *(deployment.message for deployment in deployments)]):
        print(text.rstrip(), file=sys.stderr)
    return UserError(f"{name} failed to deploy; correct the error above.")
