"""Reads the options that `gateway run` has in common with `serve run`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from gateway.base.errors import UserError
from gateway.config.settings import DeploySettings


def deploy_settings(
    target: str,
    arguments: Sequence[str],
    runtime_env: str | None,
    runtime_env_json: str | None,
    working_dir: str | None,
    **others: Any,
) -> DeploySettings:
    environment = _runtime_env(runtime_env, runtime_env_json)
    if working_dir is not None:
        environment["working_dir"] = working_dir
    return DeploySettings(target, dict(map(_argument, arguments)), environment, **others)


def _argument(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not key or not value:
        raise UserError(f"{text!r} is not an argument for the builder; write KEY=VALUE.")
    return key, value


def _runtime_env(path: str | None, text: str | None) -> dict[str, Any]:
    if path is not None and text is not None:
        raise UserError("Give either --runtime-env or --runtime-env-json, not both.")
    source = "--runtime-env-json" if path is None else path
    try:
        found = (
            json.loads(text or "{}") if path is None else yaml.safe_load(Path(path).read_bytes())
        )
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{source} does not parse: {' '.join(str(error).split())}.") from None
    if not isinstance(found, dict):
        raise UserError(f'{source} must be a mapping, such as {{"pip": ["requests"]}}.')
    return found
