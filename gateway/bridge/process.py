"""Joins Ray, deploys if asked to, and serves the table until told to stop."""

import asyncio
import dataclasses
import logging
import os
import signal
import socket
import sys
from typing import NoReturn

import ray
from ray import serve

from gateway.base import logs
from gateway.bridge.launch import deploy, join
from gateway.bridge.server import Bridge
from gateway.config.settings import ClusterSettings
from gateway.control.child_messages import BridgeBootstrap, Started
from gateway.control.codec import sender
from gateway.control.parent import Parent, guard_process_group
from gateway.ray_compat import driver

logger = logging.getLogger(__name__)


def run(parent: Parent[BridgeBootstrap]) -> None:
    settings = parent.bootstrap.settings
    if join.uses_tls():
        settings = dataclasses.replace(settings, encrypt=True)
    own_cluster = _join_and_deploy(settings, parent)
    asyncio.run(_serve(settings, parent, own_cluster))


def _join_and_deploy(settings: ClusterSettings, parent: Parent[BridgeBootstrap]) -> bool:
    """Returns whether this process started the cluster."""
    if settings.deploy is None:
        join.join(settings)
        return False
    sys.path.insert(0, os.getcwd())
    start_application = deploy.prepare(settings.deploy, parent.bootstrap.taken_ports)
    own_cluster = False
    if not ray.is_initialized():
        own_cluster = join.wants_local(settings.address)
        if own_cluster:
            # Ray's dashboard agent would otherwise linger for minutes.
            guard_process_group()
            join.start_local()
        else:
            join.join(settings)
    start_application()
    return own_cluster


async def _serve(
    settings: ClusterSettings, parent: Parent[BridgeBootstrap], own_cluster: bool
) -> None:
    bridge = Bridge(settings, parent.bootstrap.tokens, driver.own_node())
    raylet_ended = asyncio.create_task(join.wait_for_raylet_to_end(driver.raylet_address()))
    serving = asyncio.create_task(bridge.serve(socket.socket(fileno=parent.bootstrap.listener)))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    channel = await parent.connect()
    channel.start(lambda _: None, lambda: signal.raise_signal(signal.SIGTERM))
    sender(channel)(Started(own_cluster=own_cluster))
    await asyncio.wait([serving, raylet_ended], return_when=asyncio.FIRST_COMPLETED)
    if raylet_ended.done():
        logger.error("This Ray node has stopped.")
        _exit(1)
    if not serving.cancelled():
        logger.error("The bridge failed.", exc_info=serving.exception())
        _exit(1)
    if own_cluster:
        serve.shutdown()  # so that the application's own clean-up runs
    ray.shutdown()
    _exit(0)


def _exit(code: int) -> NoReturn:
    """An orderly exit would wait for threads that are blocked in Ray."""
    logs.flush()
    sys.stdout.flush()
    os._exit(code)
