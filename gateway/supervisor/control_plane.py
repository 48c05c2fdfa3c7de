"""One gateway's control plane: passes the table and the configuration down, and load up."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gateway.admin.overview import Overview
from gateway.admin.server import Admin
from gateway.base import addresses
from gateway.config.load import to_plain
from gateway.config.settings import Settings, tokens_from_environment
from gateway.config.watch import ConfigWatch
from gateway.control import untyped as records
from gateway.filters.keys import limit_names
from gateway.proxy.route import fallback_reason
from gateway.proxy.table import Change
from gateway.supervisor import config_warnings
from gateway.supervisor.bridge_child import STOP_SECONDS, BridgeChild
from gateway.supervisor.bridge_client import BridgeClient

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]

_LOAD_SECONDS = 0.5
_STATE_SECONDS = 1.0
_DEMAND_MEMORY = 0.5  # how much of the demand so far counts in the next report


@dataclasses.dataclass
class _Member:
    send: Callable[[Message], None]
    queued: Sequence[Any] = ()
    state: Message | None = None
    answered: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class ControlPlane:
    def __init__(self, settings: Settings, taken_ports: Sequence[int] = ()) -> None:
        self.id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.config = ConfigWatch(settings.config)
        self.servable = asyncio.Event()
        self.draining = False
        self.worker_restarts: Callable[[], int] = lambda: 0
        self.admin = Admin(self.is_ready, self.overview)
        self._members: dict[int, _Member] = {}
        self._serving: set[int] = set()
        self._slots: dict[str, int] = {}
        self._shares: Mapping[str, float] = {}
        self._asked = Counter[str]()
        self._demand: dict[str, float] = {}
        self._warnings: list[str] = []

        config = self.config.config
        tokens, bridges = tokens_from_environment(), settings.bridges
        encrypt = self._encrypt = settings.cluster.encrypt or bool(config.tls)
        self._own_bridge: BridgeChild | None = None
        if not bridges:
            tokens = tokens or (secrets.token_urlsafe(32),)
            sock = addresses.listen("127.0.0.1", 0, "--bridge")
            bridges = (sock.getsockname(),)
            self._own_bridge = BridgeChild(
                sock,
                dataclasses.replace(settings.cluster, encrypt=encrypt),
                tokens,
                taken_ports,
                [key.secret_env for key in config.keys if key.secret_env],
            )
        self.bridge = BridgeClient(
            bridges, tokens, self.id, encrypt, self._on_changes, self._on_shares
        )
        self._on_config()

    async def run(self) -> None:
        """Runs until cancelled, or until something goes wrong that the operator must fix."""
        jobs = [self._follow_bridge(), self._report_load(), self.config.run(self._on_config)]
        if self._own_bridge is not None:
            jobs.append(self._own_bridge.keep_running())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            if self._own_bridge is not None:
                await self._own_bridge.retire(STOP_SECONDS, terminate=True)

    def kill_bridge(self) -> None:
        if self._own_bridge is not None:
            self._own_bridge.kill()

    def is_ready(self) -> bool:
        return self.servable.is_set() and bool(self._serving) and not self.draining

    def attach(self, worker: int, send: Callable[[Message], None]) -> None:
        """A new worker gets the last table, even while no bridge is up."""
        self._members[worker] = _Member(send)
        send(self._config_message())
        send({"type": "shares", "shares": self._shares})
        if self.bridge.session is not None:
            send(self._table_message(records.difference({}, self.bridge.records)))
        send({"type": "serve"})
        if self.draining:
            send({"type": "drain"})

    def detach(self, worker: int) -> None:
        del self._members[worker]
        self._serving.discard(worker)

    def broadcast(self, message: Message) -> None:
        for member in self._members.values():
            member.send(message)

    def drain(self) -> None:
        self.draining = True
        self.broadcast({"type": "drain"})

    def on_message(self, worker: int, message: Message) -> None:
        member = self._members[worker]
        if message["type"] == "started":
            self._serving.add(worker)
        elif message["type"] == "report":
            member.queued = message["queued"]
            self._asked.update(message["demand"])
            self.admin.add_report(worker, message["measured"])
            if message["urgent"]:
                self._send_load()
        elif message["type"] == "state":
            member.state = message["state"]
            member.answered.set()

    async def overview(self) -> Overview:
        members = [self._members[worker] for worker in sorted(self._serving)]
        for member in members:
            member.answered.clear()
            member.send({"type": "describe"})
        # A worker that is too busy to answer is shown as it last was.
        with contextlib.suppress(asyncio.TimeoutError):
            answers = asyncio.gather(*(member.answered.wait() for member in members))
            await asyncio.wait_for(answers, _STATE_SECONDS)
        session = self.bridge.session
        return Overview(
            gateway_id=self.id,
            ready=self.is_ready(),
            draining=self.draining,
            bridge=addresses.join(*session.address) if session and session.alive else None,
            contact_age=time.monotonic() - session.contact_at if session else None,
            records=self.bridge.records,
            fallbacks=self._fallbacks(),
            warnings=[*filter(None, [self.config.problem]), *self._warnings],
            worker_restarts=self.worker_restarts(),
            workers=[member.state for member in members if member.state is not None],
        )

    async def _follow_bridge(self) -> None:
        if self._own_bridge is not None:
            await self._own_bridge.started.wait()
        await self.bridge.run()

    def _on_config(self) -> None:
        config = self.config.config
        # A key keeps its place in shared memory, so that a reload does not refill its bucket.
        kept = {key.name: self._slots[key.name] for key in config.keys if key.name in self._slots}
        taken = set(kept.values())
        free = (slot for slot in itertools.count() if slot not in taken)
        self._slots = {k.name: kept[k.name] if k.name in kept else next(free) for k in config.keys}
        self.broadcast(self._config_message())
        self.bridge.subscribe(
            [
                (model.app, name)
                for model in config.models
                for name in (model.server, model.prefill, model.decode)
                if name
            ]
        )
        self._review()

    def _on_changes(self, changes: Sequence[Change]) -> None:
        if not self.servable.is_set() and records.servable_apps(self.bridge.records):
            self.servable.set()
        self.broadcast(self._table_message(changes))
        if any(kind != "replica" for kind, _, _ in changes):
            self._review()

    def _on_shares(self, shares: Mapping[str, float]) -> None:
        if shares != self._shares:
            self._shares = shares
            self.broadcast({"type": "shares", "shares": shares})

    def _config_message(self) -> Message:
        return {"type": "config", "config": to_plain(self.config.config), "slots": self._slots}

    def _table_message(self, changes: Sequence[Change]) -> Message:
        session = self.bridge.session
        assert session is not None
        return {
            "type": "table",
            "changes": changes,
            "ready": self.servable.is_set(),
            "secrets": self.bridge.secrets(session),
            "encrypt": self._encrypt,
            "own_bridge": self._own_bridge is not None,
            "bridge_is_local": addresses.is_loopback(session.address[0]),
        }

    def _fallbacks(self) -> dict[str, str]:
        table = self.bridge.records
        options = table.get(("options", ""), {})
        reasons = {
            name: fallback_reason(name, app, options, self.config.config)
            for name, app in records.of_kind(table, "app").items()
        }
        return {name: reason for name, reason in reasons.items() if reason}

    def _review(self) -> None:
        options = self.bridge.records.get(("options", ""), {})
        self.config.cluster_certificates = options.get("tls_files") or ()
        warnings = config_warnings.warnings(
            self.config.config, self.bridge.records, self._fallbacks()
        )
        for warning in warnings:
            if warning not in self._warnings:
                logger.warning("%s", warning)
        self._warnings = warnings

    async def _report_load(self) -> None:
        while True:
            await asyncio.sleep(_LOAD_SECONDS)
            names = (name for key in self.config.config.keys for name in limit_names(key))
            self._demand = {
                name: round(_DEMAND_MEMORY * self._demand.get(name, 0) + self._asked[name], 3)
                for name in names
            }
            self._asked.clear()
            self._send_load()

    def _send_load(self) -> None:
        queued = Counter[tuple[str, str]]()
        for member in self._members.values():
            queued.update(dict(member.queued))
        self.bridge.send({"type": "load", "queued": list(queued.items()), "demand": self._demand})
