"""The admin port. It only reads."""

import asyncio
import base64
import functools
import hashlib
import json
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.control.messages import Measurements
from gateway.supervisor.admin import status
from gateway.supervisor.admin.exposition import Exposition
from gateway.supervisor.admin.status import Overview
from gateway.supervisor.admin.traffic import Recent, Totals

logger = logging.getLogger(__name__)

# aiohttp would log a malformed request with a traceback, and quote what the client sent.
_server_logger = logger.getChild("server")
_server_logger.addFilter(lambda record: not _is_clients_fault(record))

_PAGE_FILES = ("page.html", "page.css", "elements.js", "charts.js", "graph.js", "page.js")
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_REVIEW_SECONDS = 5.0
_REPEAT_SECONDS = 600.0
# Closing a connection takes a few turns of the loop, in which more are accepted. These two limits
# together keep the admin port well under the usual limit of 1,024 descriptors.
_MAX_CONNECTIONS, _ACCEPTS_PER_TURN = 256, 32


class Admin:
    def __init__(
        self, is_ready: Callable[[], bool], overview: Callable[[], Awaitable[Overview]]
    ) -> None:
        self._is_ready = is_ready
        self._overview = overview
        self._runner: web.AppRunner | None = None
        self._listener: asyncio.Server | None = None
        self._totals = Totals()
        self._recent = Recent()
        self._asking = asyncio.Lock()
        self._review: asyncio.Task[None] | None = None
        self._logged_at: dict[tuple[str, ...], float] = {}

    def add_report(self, report: Measurements) -> None:
        self._totals.add(report)
        self._recent.add(report)
        if report.intervals and (self._review is None or self._review.done()):
            self._review = asyncio.create_task(self._log_diagnoses())

    def apps_with_traffic(self) -> list[str]:
        return self._recent.applications()

    async def start(self, sock: socket.socket) -> None:
        app = web.Application()
        app.router.add_get("/", self._page)
        app.router.add_get("/live", self._live)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/status", self._status)
        self._runner = web.AppRunner(
            app, access_log=None, logger=_server_logger, shutdown_timeout=0.1
        )
        await self._runner.setup()
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(
            self._accept, sock=sock, backlog=_ACCEPTS_PER_TURN
        )
        # asyncio also gave `backlog` to the kernel, whose queue should stay long.
        sock.listen(socket.SOMAXCONN)

    async def stop(self) -> None:
        if self._review is not None:
            self._review.cancel()
        if self._listener is not None:
            self._listener.close()
        if self._runner is not None:
            await self._runner.cleanup()

    def _accept(self) -> asyncio.Protocol:
        """The oldest connection makes room, so that idle ones cannot keep a probe out."""
        assert self._runner is not None and self._runner.server is not None
        server = self._runner.server
        for handler in server.connections[: 1 - _MAX_CONNECTIONS]:
            if handler.transport is not None:
                handler.transport.abort()
        return server()

    async def _page(self, _: web.Request) -> web.Response:
        body, headers = _load_page()
        return web.Response(body=body, headers=headers)

    async def _live(self, _: web.Request) -> web.Response:
        return web.Response(text="live")

    async def _ready(self, _: web.Request) -> web.Response:
        if self._is_ready():
            return web.Response(text="ready")
        return web.Response(status=503, text="not ready")

    async def _metrics(self, request: web.Request) -> web.Response:
        own_ip = request.get_extra_info("sockname", ("",))[0]
        exposition = Exposition(*await self._look(), self._totals, own_ip)
        text = await asyncio.to_thread(exposition.render)
        return web.Response(body=text, headers={"content-type": _METRICS_TYPE})

    async def _status(self, _: web.Request) -> web.Response:
        _overview, document = await self._look()
        return web.Response(
            # Unlike orjson, this takes the halves of a surrogate pair, which YAML's escapes give.
            body=json.dumps(document, separators=(",", ":")).encode(),
            content_type="application/json",
            headers={"cache-control": "no-store", "x-content-type-options": "nosniff"},
        )

    async def _look(self) -> tuple[Overview, dict[str, Any]]:
        """The overview, and the status document that is made from it."""
        # A worker sends a report before its state, so every request that has ended is counted.
        async with self._asking:
            overview = await self._overview()
        document = status.build(overview, self._totals, self._recent.by_application())
        return overview, document | self._recent.model_usage()

    async def _log_diagnoses(self) -> None:
        """Log each diagnosis, for an operator who looks only after the load has ended."""
        await asyncio.sleep(_REVIEW_SECONDS)
        _overview, document = await self._look()
        now = time.monotonic()
        self._logged_at = {k: at for k, at in self._logged_at.items() if now - at < _REPEAT_SECONDS}
        for found in document["diagnoses"]:
            key = (found["kind"], found["application"], found["deployment"])
            if key not in self._logged_at:
                self._logged_at[key] = now
                logger.info("%s", found["message"])


@functools.cache
def _load_page() -> tuple[bytes, dict[str, str]]:
    """The status page's body and headers. It is one document, which may load only /status."""
    folder = Path(__file__).with_name("page")
    html, style, *scripts = ((folder / name).read_text("utf-8") for name in _PAGE_FILES)
    script = "\n".join(scripts)
    html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    policy = (
        f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": policy}
    return html.encode(), headers


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _is_clients_fault(record: logging.LogRecord) -> bool:
    return isinstance(record.exc_info and record.exc_info[1], HttpProcessingError)
