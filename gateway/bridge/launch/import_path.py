"""Deploys the application at `MODULE:VARIABLE`, and with --reload again after each change."""

import importlib
import inspect
import logging
import sys
import traceback
from pathlib import Path

import watchfiles
from ray import serve
from ray.serve.exceptions import RayServeException

import gateway
from gateway.base import addresses
from gateway.base.errors import UserError
from gateway.bridge.launch.failures import show_failure
from gateway.config.settings import DeploySettings
from gateway.control.child_messages import ServeAddresses
from gateway.ray_compat.controller import serve_is_running
from gateway.ray_compat.deploy import Application

logger = logging.getLogger(__name__)

_REMEDY = "name a Serve application as MODULE:VARIABLE, from the folder that holds the module"


class ImportPath:
    def __init__(self, settings: DeploySettings) -> None:
        self._settings = settings
        self._imported_before = set(sys.modules)
        # A cached file is trusted if its source has the same size and was saved in the same second.
        sys.dont_write_bytecode |= settings.reload
        self._application = self._build()

    def submit(self) -> ServeAddresses:
        logger.info("Deploying %s.", self._settings.target)
        if not serve_is_running():
            # Serve's proxy stays on for the fallback, on a port that the gateway does not use.
            serve.start(http_options={"host": "127.0.0.1", "port": addresses.free_port()})
        return ServeAddresses()

    def follow(self) -> list[str]:
        """Returns the application's name if it failed. With --reload, only then does it return."""
        if not self._run(self._application):
            return [self._settings.name]
        if self._settings.reload:
            self._reload_on_changes()
        return []

    def _build(self) -> Application:
        target = self._settings.target
        module_name, _, name = target.rpartition(":" if ":" in target else ".")
        if not all(part.isidentifier() for part in (*module_name.split("."), name)):
            raise UserError(f"Cannot load {target}; {_REMEDY}.")
        try:
            module = importlib.import_module(module_name)
        except (Exception, SystemExit) as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if f"{module_name}.".startswith(f"{missing}."):
                raise UserError(f"Cannot load {target} ({error}); {_REMEDY}.") from None
            traceback.print_exc()
            raise UserError(f"Cannot import {module_name}; correct the error above.") from None
        if not hasattr(module, name):
            raise UserError(f"Cannot load {target} ({module_name} has no {name}); {_REMEDY}.")
        found = getattr(module, name)
        try:
            return Application(found, self._settings.arguments)
        except (Exception, SystemExit) as error:
            if inspect.isfunction(found):
                traceback.print_exc()
                raise UserError(f"The builder {target} failed; correct the error above.") from None
            remedy = "leave them out" if isinstance(found, serve.Application) else _REMEDY
            raise UserError(f"Cannot load {target} ({str(error).rstrip('.')}); {remedy}.") from None

    def _run(self, application: Application) -> bool:
        try:
            application.run(self._settings.name, self._settings.route_prefix)
        except (RuntimeError, RayServeException, ValueError, TypeError) as error:
            show_failure(self._settings.name, str(error))
            return False
        return True

    def _reload_on_changes(self) -> None:
        settings = self._settings
        working_dir = Path(settings.runtime_env.get("working_dir") or settings.app_dir)
        folders = {
            path.resolve() for path in (working_dir, Path(settings.app_dir)) if path.is_dir()
        }
        # Not every file, or a log in the folder would cause reloads for ever.
        sources = watchfiles.PythonFilter(extra_extensions=(".yaml", ".yml", ".toml"))
        logger.info("Watching %s for changes.", " and ".join(sorted(map(str, folders))))
        if settings.runtime_env.get("working_dir"):
            logger.warning(
                "Replicas keep the working directory as it was at the start, so a change to a "
                "module that they import does not reach them. On one machine, use --app-dir."
            )
        for _ in watchfiles.watch(*folders, watch_filter=sources):
            logger.info("Reloading %s.", settings.target)
            self._forget_modules(folders)
            try:
                application = self._build()
            except UserError as error:
                logger.error("%s The old version keeps serving.", error)
                continue
            if self._run(application):
                self._application = application
                logger.info("Reloaded %s.", settings.target)
            elif self._run(self._application):  # Serve has stopped old replicas for the new ones.
                logger.error("The reload failed. The old version keeps serving.")
            else:
                logger.error(
                    "The reload failed, and so did the old version, whose replicas import the "
                    "changed files too. The application is down until the next change."
                )

    def _forget_modules(self, folders: set[Path]) -> None:
        """So that the next import reads all of the user's own files again."""
        installed = [Path(sys.prefix).resolve(), Path(gateway.__file__).resolve().parent]
        for name in sys.modules.keys() - self._imported_before:
            if file := getattr(sys.modules[name], "__dict__", {}).get("__file__"):
                is_under = Path(file).resolve().is_relative_to
                if any(map(is_under, folders)) and not any(map(is_under, installed)):
                    del sys.modules[name]
        importlib.invalidate_caches()
