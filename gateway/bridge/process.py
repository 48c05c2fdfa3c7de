"""Joins Ray, deploys if asked to, and serves the table until told to stop."""

import asyncio
import dataclasses
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from ray import serve

from gateway.base import logs
from gateway.base.errors import UserError
from gateway.bridge.launch import join
from gateway.bridge.launch.deploy import ImportPath, ServeFile, Startup, any_application_can_run
from gateway.bridge.server import Bridge
from gateway.config.settings import ClusterSettings, DeploySettings
from gateway.control.messages import BridgeBootstrap, GaveUp, Started, sender
from gateway.control.parent import Parent
from gateway.ray_compat import driver, names

logger = logging.getLogger(__name__)

Target = ImportPath | ServeFile  # what `gateway run` deploys


def run(parent: Parent[BridgeBootstrap]) -> None:
    settings = parent.bootstrap.settings
    if join.uses_tls():
        settings = dataclasses.replace(settings, encrypt=True)
    if settings.deploy is None:
        join.join(settings)
        asyncio.run(_serve(settings, parent, Started(), None))
        return
    if reason := names.DEPLOYING.lost:
        raise UserError(
            f"Cannot deploy {settings.deploy.target}, because {reason}; deploy it with "
            "`serve run` or `serve deploy`, and start the gateway without a target."
        )
    startup = Startup(settings, settings.deploy)
    # Loaded first, so that a mistake shows before a cluster is started for it.
    target = _load(settings.deploy, startup)
    startup.init_ray()
    target.submit()
    started = Started(own_cluster=startup.own_cluster, addresses=startup.addresses)
    asyncio.run(_serve(settings, parent, started, target))


def _load(deploy: DeploySettings, startup: Startup) -> Target:
    sys.path.insert(0, os.path.abspath(deploy.app_dir))
    if not deploy.is_file:
        reload = deploy.reload and not names.RELOADING.lost
        return ImportPath(dataclasses.replace(deploy, reload=reload), startup)
    if deploy.arguments or deploy.reload or (deploy.name, deploy.route_prefix) != ("default", "/"):
        logger.warning("A Serve file takes no arguments, --name, --route-prefix or --reload.")
    return ServeFile(Path(deploy.target))


async def _wait_for_total_failure(target: Target | None) -> str:
    """Returns only if no application can run. Meanwhile each is served as soon as it is ready."""
    try:
        failed = await asyncio.to_thread(target.follow) if target else []
        if failed and not await asyncio.to_thread(any_application_can_run):
            return f"{', '.join(failed)} failed to deploy; correct the error above."
    except Exception:
        logger.exception("Lost track of the deployment; `serve status` shows how it ends.")
    return await asyncio.Future()


async def _serve(
    settings: ClusterSettings,
    parent: Parent[BridgeBootstrap],
    started: Started,
    target: Target | None,
) -> None:
    bridge = Bridge(settings, parent.bootstrap.tokens, driver.own_node())
    raylet_ended = asyncio.create_task(join.wait_for_raylet_to_end(driver.raylet_address()))
    serving = asyncio.create_task(bridge.serve(socket.socket(fileno=parent.bootstrap.listener)))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    channel = await parent.connect()
    channel.start(lambda _: None, lambda: signal.raise_signal(signal.SIGTERM))
    sender(channel)(started)
    failure = asyncio.create_task(_wait_for_total_failure(target))
    await asyncio.wait([serving, raylet_ended, failure], return_when=asyncio.FIRST_COMPLETED)
    if failure.done() or raylet_ended.done():
        node_stopped = GaveUp("This Ray node has stopped.", expected=not started.own_cluster)
        sender(channel)(GaveUp(failure.result(), final=True) if failure.done() else node_stopped)
        channel.flush()
        _exit(1)
    if not serving.cancelled():
        logger.error("The bridge failed.", exc_info=serving.exception())
        _exit(1)
    if started.own_cluster:
        serve.shutdown()  # so that the application's own clean-up runs
    driver.leave()
    _exit(0)


def _exit(code: int) -> NoReturn:
    """An orderly exit would wait for threads that are blocked in Ray."""
    logs.flush()
    sys.stdout.flush()
    os._exit(code)
