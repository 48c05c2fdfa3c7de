"""The handlers as Serve applications. Each function builds one, in the cluster's driver."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from loadtest.harness import handlers
from tests.support.cluster import ECHO_SERVICER

SERVICERS = [
    ECHO_SERVICER,
    "examples.catboost_grpc.regressor_pb2_grpc.add_RegressorServicer_to_server",
]
_TUNED = {"max_ongoing_requests": 1000, "logging_config": {"enable_access_log": False}}
_SERVE_DEFAULTS = {"max_ongoing_requests": 5, "logging_config": {"enable_access_log": True}}


class Plain:
    async def __call__(self, request: Request) -> Response:
        return await handlers.handle(request)

    async def Unary(self, note: Any) -> Any:
        return note


def plain(**options: Any) -> Any:
    return serve.deployment(**_TUNED | options)(Plain).bind()


def fastapi(**options: Any) -> Any:
    @serve.ingress(handlers.api)
    class Api:
        pass

    return serve.deployment(**_TUNED | options)(Api).bind()


def fastapi_defaults() -> Any:
    return fastapi(**_SERVE_DEFAULTS)


def catboost() -> Any:
    from examples.catboost_grpc.app import Regressor

    return Regressor.options(**_TUNED).bind()


def imported(target: str) -> Any:
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(module), name)


def check_import(target: str, folder: Path) -> None:
    """So that a slip in the name costs no cluster."""
    sys.path.insert(0, str(folder))
    try:
        found = imported(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.UsageError(f"Cannot load {target} from {folder}: {error}.") from None
    if not isinstance(found, serve.Application):
        raise click.UsageError(f"{target} is not a Serve application; name the result of bind().")


def start_serve(location: str, port: int, grpc_port: int) -> None:
    """With the proxy's access log off, as the gateway's is."""
    serve.start(
        proxy_location=location,
        http_options={"host": "127.0.0.1", "port": port},
        grpc_options={"port": grpc_port, "grpc_servicer_functions": SERVICERS},
        logging_config={"enable_access_log": False},
    )


BUILDERS: dict[str, Callable[[], Any]] = {
    "plain": plain,
    "fastapi": fastapi,
    "defaults": fastapi_defaults,
    "catboost": catboost,
}
