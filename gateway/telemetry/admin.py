"""The admin port."""

import socket
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from gateway.telemetry.overview import Overview


class Admin:
    def __init__(
        self, is_ready: Callable[[], bool], overview: Callable[[], Awaitable[Overview]]
    ) -> None:
        self._is_ready = is_ready
        self._overview = overview
        self._runner: web.AppRunner | None = None

    def add_report(self, worker: int, report: Any) -> None:
        """Takes each worker's `Recorder.take_report`."""

    async def start(self, sock: socket.socket) -> None:
        app = web.Application()
        app.router.add_get("/live", self._live)
        app.router.add_get("/ready", self._ready)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, sock).start()

    async def stop(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()

    async def _live(self, _: web.Request) -> web.Response:
        return web.Response(text="live")

    async def _ready(self, _: web.Request) -> web.Response:
        if self._is_ready():
            return web.Response(text="ready")
        return web.Response(status=503, text="not ready")
