"""The gateway as an ASGI application: `uvicorn gateway.asgi:app`.

It is set up by the `GATEWAY_*` variables. Each of the server's processes is a gateway of its own.
"""

import asyncio
import contextlib
import functools
import logging
import os
import signal

from gateway.base import addresses, logs
from gateway.base.errors import UserError
from gateway.base.rates import Buckets
from gateway.cli import settings_from_environment
from gateway.config.settings import is_service_link
from gateway.control.messages import Started
from gateway.supervisor.control_plane import ControlPlane
from gateway.transport.asgi import AsgiDownstream, Receive, Scope, Send
from gateway.worker.data_plane import DataPlane

__all__ = ["app"]

logger = logging.getLogger(__name__)


class _Gateway:
    def __init__(self) -> None:
        self._settings = settings_from_environment()
        logs.configure(f"gateway {os.getpid()}")
        self._control_plane = control_plane = ControlPlane(self._settings)
        self.data_plane = DataPlane(
            self._settings, Buckets(), lambda sent: control_plane.on_message(0, sent)
        )
        control_plane.attach(0, self.data_plane.on_message)
        control_plane.on_message(0, Started())
        self._running = asyncio.create_task(self._run())

    async def stop(self) -> None:
        self._running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._running
        await self.data_plane.close()
        await self._control_plane.admin.stop()

    async def _run(self) -> None:
        settings = self._settings
        try:
            # Only when asked for, because a server's processes cannot all have the default port.
            if (port := os.environ.get("GATEWAY_ADMIN_PORT")) and not is_service_link(port):
                sock = addresses.listen(settings.admin_host, settings.admin_port, "--admin-port")
                await self._control_plane.admin.start(sock)
            await self._control_plane.run()
        except UserError as error:
            logger.critical("%s", error)
            os.kill(os.getpid(), signal.SIGTERM)


@functools.cache
def _started() -> _Gateway:
    return _Gateway()


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "lifespan":
        data_plane = _started().data_plane
        await AsgiDownstream(data_plane.buffers, scope, receive, send).run(data_plane.handle)
        return
    await receive()
    try:
        gateway = _started()
    except UserError as error:
        await send({"type": "lifespan.startup.failed", "message": str(error)})
        return
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await gateway.stop()
    await send({"type": "lifespan.shutdown.complete"})
