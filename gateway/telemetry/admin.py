"""The admin port."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from aiohttp import web

from gateway.telemetry import status
from gateway.telemetry.exposition import Snapshot
from gateway.telemetry.overview import Overview
from gateway.telemetry.recent import Recent
from gateway.telemetry.totals import Totals

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Admin:
    def __init__(
        self, is_ready: Callable[[], bool], overview: Callable[[], Awaitable[Overview]]
    ) -> None:
        self._is_ready = is_ready
        self._overview = overview
        self._runner: web.AppRunner | None = None
        self._totals = Totals()
        self._recent = Recent()
        self._asking = asyncio.Lock()

    def add_report(self, worker: int, report: Any) -> None:
        """Takes each worker's `Recorder.take_report`."""
        self._totals.add(report)
        self._recent.add(report)

    async def start(self, sock: socket.socket) -> None:
        app = web.Application()
        app.router.add_get("/live", self._live)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/status", self._status)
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

    async def _metrics(self, _: web.Request) -> web.Response:
        snapshot = Snapshot(*await self._look(), self._totals)
        text = await asyncio.to_thread(snapshot.render)
        return web.Response(body=text, headers={"content-type": _METRICS_TYPE})

    async def _status(self, _: web.Request) -> web.Response:
        _overview, document = await self._look()
        return web.Response(body=orjson.dumps(document), content_type="application/json")

    async def _look(self) -> tuple[Overview, dict[str, Any]]:
        """Workers report as they answer, so the result counts every request that has ended."""
        async with self._asking:
            overview = await self._overview()
        return overview, status.build(overview, self._totals, self._recent.by_application())
