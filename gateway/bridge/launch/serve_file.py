"""Deploys a Serve configuration file, and follows its applications until each runs or fails."""

import logging
import time
from pathlib import Path

import pydantic
import pydantic.v1
import yaml
from ray import serve

from gateway.base.errors import UserError
from gateway.bridge.launch.failures import show_failure
from gateway.ray_compat.deploy import ServeConfig

logger = logging.getLogger(__name__)


class ServeFile:
    def __init__(self, path: Path) -> None:
        try:
            self._config = ServeConfig(yaml.safe_load(path.read_bytes()))
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
        except ValueError as error:
            raise UserError(
                f"{path} is not a Serve configuration ({_first_problem(error)}); the gateway's own "
                "file goes after --config."
            ) from None

    def submit(self) -> None:
        logger.info("Deploying %s.", ", ".join(self._config.app_names))
        self._config.submit()

    def follow(self) -> list[str]:
        """Returns the applications that failed."""
        waiting, failed = set(self._config.app_names), []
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


def _first_problem(error: ValueError) -> str:
    # Older Rays raise the ValidationError of pydantic 1.
    if not isinstance(error, pydantic.ValidationError | pydantic.v1.ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
