"""Deploys a Serve configuration file, and follows its applications until each runs or fails."""

import logging
import time
from pathlib import Path
from typing import Any

import pydantic
import pydantic.v1
import yaml
from ray import serve

from gateway.base import addresses
from gateway.base.errors import UserError
from gateway.bridge.launch.failures import show_failure
from gateway.control.child_messages import ServeAddresses
from gateway.ray_compat.controller import serve_is_running
from gateway.ray_compat.deploy import ServeConfig

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_SERVE_HTTP_PORT, _SERVE_GRPC_PORT = 8000, 9000


class ServeFile:
    def __init__(self, path: Path) -> None:
        try:
            self._document = yaml.safe_load(path.read_bytes())
            self._app_names = ServeConfig(self._document).app_names
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
        except ValueError as error:
            raise UserError(
                f"{path} is not a Serve configuration ({_first_problem(error)}); the gateway's own "
                "file goes after --config."
            ) from None

    def submit(self) -> ServeAddresses:
        """Returns the file's addresses if they are the gateway's now, and not Serve's proxy's."""
        logger.info("Deploying %s.", ", ".join(self._app_names))
        document, taken_over = self._document, ServeAddresses()
        if not serve_is_running():
            http, grpc = (document.get(name) or {} for name in ("http_options", "grpc_options"))
            taken_over = _addresses(http, grpc)
            # The proxy stays on for the fallback, where no client can use it to go round the keys.
            document = document | {
                "http_options": http | {"host": _LOOPBACK, "port": addresses.free_port()},
                "grpc_options": grpc | {"port": addresses.free_port()},
            }
        ServeConfig(document).submit(_LOOPBACK, lambda port: port)
        return taken_over

    def follow(self) -> list[str]:
        """Returns the applications that failed."""
        waiting, failed = set(self._app_names), []
        while waiting:
            time.sleep(0.2)
            overviews = serve.status().applications
            for name in sorted(waiting):
                overview = overviews.get(name)
                if overview is None or overview.status == "RUNNING":
                    waiting.remove(name)
                elif overview.status == "DEPLOY_FAILED":
                    waiting.remove(name)
                    failed.append(name)
                    show_failure(name, overview.message)
        return failed


def _addresses(http: dict[str, Any], grpc: dict[str, Any]) -> ServeAddresses:
    host = http.get("host") or _LOOPBACK
    # Serve's gRPC proxy has no host to set, and listens on every interface.
    grpc_host = "0.0.0.0" if "port" in grpc else host
    has_grpc = bool(grpc.get("grpc_servicer_functions"))
    return ServeAddresses(
        http=(host, int(http.get("port", _SERVE_HTTP_PORT))),
        grpc=(grpc_host, int(grpc.get("port", _SERVE_GRPC_PORT))) if has_grpc else None,
    )


def _first_problem(error: ValueError) -> str:
    # Older Rays raise the ValidationError of pydantic 1.
    if not isinstance(error, pydantic.ValidationError | pydantic.v1.ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
