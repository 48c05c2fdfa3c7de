"""Deploys what `gateway run` was given: a Serve file, or an application at `MODULE:VARIABLE`."""

import copy
import dataclasses
import importlib
import inspect
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import ray
import watchfiles
import yaml
from ray import serve
from ray.exceptions import RuntimeEnvSetupError
from ray.serve import Application
from ray.serve.exceptions import RayServeException

import gateway
from gateway.base import addresses, logs
from gateway.base.errors import UserError
from gateway.bridge.launch import join
from gateway.config.settings import ClusterSettings, DeploySettings
from gateway.control.messages import ServeAddresses
from gateway.control.parent import guard_process_group
from gateway.ray_compat.driver import deploy
from gateway.ray_compat.driver.controller import serve_is_running

logger = logging.getLogger(__name__)

_REMEDY = "name a Serve application as MODULE:VARIABLE, from the folder that holds the module"
_RENEWAL_SECONDS = 60
_SERVE_HTTP_PORT, _SERVE_GRPC_PORT = 8000, 9000


class Startup:
    """Starts Ray and Serve with the gateway's options, even if the application's module does it.

    It replaces `ray.init` and `serve.start`, so make it before the application is imported.
    """

    def __init__(self, cluster: ClusterSettings, settings: DeploySettings) -> None:
        self.own_cluster = False
        self.addresses = ServeAddresses()  # where the gateway serves in the proxy's place
        self.runtime_env = settings.runtime_env  # as given, before Ray uploads its folders
        self._cluster, self._settings = cluster, settings
        self._context: Any = None
        ray.init = self.init_ray
        deploy.intercept_serve_start(self._choose_options)
        run = serve.run

        def run_without_blocking(target: Any, blocking: bool = False, *more: Any, **by: Any) -> Any:
            """A module that blocked here would never finish importing."""
            return run(target, False, *more, **by)

        serve.run = run_without_blocking

    def init_ray(self, address: str | None = None, **options: Any) -> Any:
        """A second call does nothing, since --reload runs the module's own call again."""
        if ray.is_initialized():
            return self._context
        if address in (None, "auto"):
            address = self._cluster.address
        assert address is not None
        self.runtime_env = self.runtime_env | dict(options.pop("runtime_env", None) or {})
        settings = dataclasses.replace(self._settings, runtime_env=copy.deepcopy(self.runtime_env))
        self.own_cluster = join.wants_local(address)
        if self.own_cluster:
            # Ray's dashboard agent would otherwise linger for minutes.
            guard_process_group()
            self._context = join.start_local(settings, options)
        else:
            cluster = dataclasses.replace(self._cluster, address=address, deploy=settings)
            self._context = join.join(cluster, options)
        return self._context

    def _choose_options(self, http: deploy.Options, grpc: deploy.Options) -> deploy.Choice:
        self.init_ray()
        is_running = serve_is_running()
        if is_running and not deploy.serve_is_on_loopback():
            return None  # Somebody else started it, and its proxies have the addresses.
        if self.addresses == ServeAddresses():
            self.addresses = _addresses(http, grpc)
        if is_running:
            return {}, {}
        # The proxies stay on for the fallback, where no client can use them to go round the guards.
        host = None if http.get("host", "") is None else "127.0.0.1"  # None turns them off.
        ports = addresses.free_ports()
        return http | {"host": host, "port": next(ports)}, grpc | {"port": next(ports)}


def _addresses(http: deploy.Options, grpc: deploy.Options) -> ServeAddresses:
    host = http.get("host") or ""
    has_http = bool(host) or "port" in http
    # Serve's gRPC proxy has no host to set, and listens on every interface.
    grpc_host = "0.0.0.0" if "port" in grpc else host
    has_grpc = bool(grpc.get("grpc_servicer_functions"))
    return ServeAddresses(
        http=(host, int(http.get("port", _SERVE_HTTP_PORT))) if has_http else None,
        grpc=(grpc_host, int(grpc.get("port", _SERVE_GRPC_PORT))) if has_grpc else None,
    )


def show_failure(app_name: str, summary: str) -> None:
    """Print why an application did not deploy, with the tracebacks of its constructors."""
    overview = serve.status().applications.get(app_name)
    deployments = overview.deployments.values() if overview else ()
    logger.error("%s failed to deploy:", app_name)
    logs.flush()
    for text in filter(None, [summary, *(deployment.message for deployment in deployments)]):
        print(text.rstrip(), file=sys.stderr)


def any_application_can_run() -> bool:
    return any(app.status != "DEPLOY_FAILED" for app in serve.status().applications.values())


class ServeFile:
    """Deploys a Serve configuration file, and follows each application until it runs or fails."""

    def __init__(self, path: Path) -> None:
        try:
            self._config = deploy.ServeConfig(yaml.safe_load(path.read_bytes()))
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
        """Blocks until each application runs or has failed, and returns those that failed."""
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
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


class _CodeError(UserError):
    """The application's own code failed, so an edit can correct it."""


class ImportPath:
    """Deploys the application at `MODULE:VARIABLE`, and with --reload again after each change."""

    def __init__(self, settings: DeploySettings, startup: Startup) -> None:
        self._settings, self._startup = settings, startup
        self._imported_before = set(sys.modules)
        self._uploads: deploy.Options = {}  # the folders of the last version that a reload deployed
        if settings.reload:
            # Python trusts a cached file if its source has the same size and the same second.
            sys.dont_write_bytecode = True
            os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
            given = (settings.runtime_env.get("working_dir") or settings.app_dir, settings.app_dir)
            self._folders = {path.resolve() for path in map(Path, given) if path.is_dir()}
            self._changes = self._watch()
            next(self._changes)
        self._application = self._build_first()

    def submit(self) -> None:
        logger.info("Deploying %s.", self._settings.target)
        serve.start()

    def follow(self) -> list[str]:
        """Returns the application's name if it failed. With --reload, it never returns."""
        is_running = self._run(self._application)
        if self._settings.reload:
            self._reload_on_changes(self._application if is_running else None)
        return [] if is_running else [self._settings.name]

    def _build_first(self) -> Application:
        while True:
            try:
                return self._build()
            except _CodeError as error:
                if not self._settings.reload:
                    raise
                logger.error("%s Waiting for a change.", error)
            next(self._changes)
            if ray.is_initialized():  # The module started Ray before it failed.
                self._uploads = self._upload()

    def _upload(self) -> deploy.Options:
        """Replicas import from a copy of the working directory, which a change makes stale."""
        uploads = deploy.upload_folders(self._startup.runtime_env)
        deploy.use_folders(uploads)
        return uploads

    def _build(self) -> Application:
        target = self._settings.target
        module_name, _, name = target.rpartition(":" if ":" in target else ".")
        if not name.isidentifier() or not all(module_name.split(".")) or "/" in module_name:
            raise UserError(f"Cannot load {target}; {_REMEDY}.")
        try:
            module = importlib.import_module(module_name)
        except UserError:
            raise  # The module called `ray.init`, and the cluster could not be joined.
        except (Exception, SystemExit) as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if f"{module_name}.".startswith(f"{missing}."):
                raise UserError(f"Cannot load {target} ({error}); {_REMEDY}.") from None
            traceback.print_exc()
            raise _CodeError(f"Cannot import {module_name}; correct the error above.") from None
        if not hasattr(module, name):
            raise UserError(f"Cannot load {target} ({module_name} has no {name}); {_REMEDY}.")
        found = getattr(module, name)
        try:
            return deploy.build_application(found, self._settings.arguments)
        except (Exception, SystemExit) as error:
            if inspect.isfunction(found):
                traceback.print_exc()
                raise _CodeError(f"The builder {target} failed; correct the error above.") from None
            remedy = "leave them out" if isinstance(found, Application) else _REMEDY
            raise UserError(f"Cannot load {target} ({str(error).rstrip('.')}); {remedy}.") from None

    def _run(self, application: Application) -> bool:
        try:
            serve.run(
                application, name=self._settings.name, route_prefix=self._settings.route_prefix
            )
        except (RuntimeError, RayServeException, ValueError, TypeError) as error:
            show_failure(self._settings.name, str(error))
            return False
        return True

    def _watch(self) -> Iterator[None]:
        """Yields once it is watching, and then after each change, even one made during a deploy."""
        # Not every file, or a log in the folder would cause reloads for ever.
        sources = watchfiles.PythonFilter(extra_extensions=(".yaml", ".yml", ".toml"))
        batches = watchfiles.watch(
            *self._folders, watch_filter=sources, rust_timeout=200, yield_on_timeout=True
        )
        next(batches)
        yield
        renewed = time.monotonic()
        for changes in batches:
            if changes:
                logger.info("Reloading %s.", self._settings.target)
                self._forget_modules()
                yield
            elif self._uploads and time.monotonic() - renewed > _RENEWAL_SECONDS:
                deploy.keep_folders(self._uploads)
                renewed = time.monotonic()

    def _reload_on_changes(self, old: Application | None) -> None:
        logger.info("Watching %s for changes.", " and ".join(sorted(map(str, self._folders))))
        for _ in self._changes:
            try:
                uploads = self._upload()
                application = self._build()
            except (UserError, RuntimeEnvSetupError, OSError, ValueError) as error:
                outcome = "The old version keeps serving." if old else "Waiting for a change."
                logger.error("%s %s", error, outcome)
                continue
            if self._run(application):
                old, self._uploads = application, uploads
                logger.info("Reloaded %s.", self._settings.target)
                continue
            deploy.use_folders(self._uploads)
            if old is None:
                logger.error("The reload failed. Waiting for a change.")
            elif self._run(old):  # Serve has stopped old replicas for the new ones.
                logger.error("The reload failed. The old version keeps serving.")
            else:
                logger.error(
                    "The reload failed, and so did the old version, whose replicas import the "
                    "changed files too. The application is down until the next change."
                )

    def _forget_modules(self) -> None:
        """So that the next import reads all of the user's own files again."""
        installed = [Path(sys.prefix).resolve(), Path(gateway.__file__).resolve().parent]
        for name in sys.modules.keys() - self._imported_before:
            if file := getattr(sys.modules[name], "__dict__", {}).get("__file__"):
                is_under = Path(file).resolve().is_relative_to
                if any(map(is_under, self._folders)) and not any(map(is_under, installed)):
                    del sys.modules[name]
        importlib.invalidate_caches()
