"""Follows the first bridge that works, and keeps its last table while none does."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gateway import addresses
from gateway.errors import UserError
from gateway.request import Address
from gateway.routing import records as table_records
from gateway.routing.records import Records
from gateway.routing.table import Change
from gateway.transport.link import dial_replica
from gateway.wire.channel import Channel
from gateway.wire.frames import MAX_CONTROL_BLOCK
from gateway.wire.handshake import HandshakeError, bridge_key, dial

logger = logging.getLogger(__name__)

_DIAL_SECONDS = 2.0
_TABLE_SECONDS = 3.0
_SILENCE_SECONDS = 5.0
_LOOK_AROUND_SECONDS = 2.0
_RETRY_SECONDS = 0.25
# A bridge that has lost its controller for this long gives way to one that has not.
_STALE_SECONDS = 15.0
# With no bridge for this long, another cluster is taken even if it cannot serve yet.
_ORPHAN_SECONDS = 10.0


class Session:
    """One connection to one bridge, with that bridge's table."""

    def __init__(self, address: Address, channel: Channel, wake: Callable[[], None]) -> None:
        self.address = address
        self.channel = channel
        self.records: Records = {}
        self.secret: str | None = None
        self.heard_at = time.monotonic()
        self.contact_at = time.monotonic()
        self.has_table = asyncio.Event()
        self.listener: Callable[[Mapping[str, Any]], None] | None = None
        channel.start(self._on_message, wake)

    @property
    def alive(self) -> bool:
        return not self.channel.closed and time.monotonic() - self.heard_at < _SILENCE_SECONDS

    @property
    def healthy(self) -> bool:
        return self.alive and time.monotonic() - self.contact_at < _STALE_SECONDS

    @property
    def cluster(self) -> Any:
        return self.records["options", ""]["cluster"]

    def _on_message(self, message: Mapping[str, Any]) -> None:
        self.heard_at = time.monotonic()
        if message["type"] == "hello":
            self.secret = message["secret"]
        elif message["type"] in ("table", "changes"):
            table_records.apply(self.records, message["changes"])
            if message.get("contact_age") is not None:
                self.contact_at = self.heard_at - message["contact_age"]
            self.has_table.set()
        elif message["type"] == "beat" and message["contact_age"] is not None:
            self.contact_at = self.heard_at - message["contact_age"]
        if self.listener is not None:
            self.listener(message)


class BridgeClient:
    """Every gateway prefers the same bridge, so that one bridge sees all the demand for a key."""

    def __init__(
        self,
        bridges: Sequence[Address],
        tokens: Sequence[str],
        gateway_id: str,
        require_tls: bool,
        on_changes: Callable[[Sequence[Change]], None],
        on_shares: Callable[[Mapping[str, float]], None],
    ) -> None:
        self.session: Session | None = None
        self._bridges = bridges
        self._tokens = tokens
        self._require_tls = require_tls
        self._on_changes = on_changes
        self._on_shares = on_shares
        self._subscription: dict[str, Any] = {"type": "subscribe", "gateway": gateway_id}
        self.subscribe(())
        self._wake = asyncio.Event()
        self._problems: dict[str, str] = {}

    @property
    def records(self) -> Records:
        return self.session.records if self.session else {}

    def secrets(self, session: Session) -> Sequence[str]:
        """What link keys are derived from."""
        return [session.secret] if session.secret else self._tokens

    def subscribe(self, deployments: Sequence[tuple[str, str]]) -> None:
        """Ask for these deployments in the table too, besides those that the bridge finds."""
        self._subscription["deployments"] = deployments
        self.send(self._subscription)

    def send(self, message: Mapping[str, Any]) -> None:
        if self.session is not None and self.session.alive:
            self.session.channel.send(message)

    async def run(self) -> None:
        try:
            while True:
                self._wake.clear()
                await self._look_for_better()
                settled = self.session is not None and self.session.alive
                pause = _LOOK_AROUND_SECONDS if settled else _RETRY_SECONDS
                timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
                await self._wake.wait()
                timer.cancel()
        finally:
            if self.session is not None:
                self.session.channel.close()

    async def _look_for_better(self) -> None:
        candidates = await self._resolve()
        refusals = []
        for address in candidates:
            current = self.session
            if current and current.address == address and current.alive:
                if current.healthy:
                    return
                continue
            try:
                candidate = await self._open(address)
            except (OSError, asyncio.TimeoutError) as error:
                name = addresses.join(*address)
                if isinstance(error, HandshakeError):
                    refusals.append(f"The bridge at {name} {error}.")
                self._note(name, str(error) or "it has no table yet")
                continue
            if await self._is_better(candidate):
                self._adopt(candidate)
                return
            candidate.channel.close()
        if self.session is None and refusals and len(refusals) == len(candidates):
            raise UserError(refusals[0])

    async def _resolve(self) -> list[Address]:
        """Names are looked up every time, because an upgrade points them at a new cluster."""
        found: list[Address] = []
        for host, port in self._bridges:
            try:
                results = await asyncio.get_running_loop().getaddrinfo(
                    host, port, type=socket.SOCK_STREAM
                )
            except OSError as error:
                self._note(host, str(error))
            else:
                found += sorted({(str(result[4][0]), port) for result in results})
        return found

    async def _open(self, address: Address) -> Session:
        keys = [bridge_key(token) for token in self._tokens or [""]]
        opening = dial(*address, keys, MAX_CONTROL_BLOCK, require_tls=self._require_tls)
        session = Session(address, await asyncio.wait_for(opening, _DIAL_SECONDS), self._wake.set)
        session.channel.send(self._subscription)
        try:
            await asyncio.wait_for(session.has_table.wait(), _TABLE_SECONDS)
        except BaseException:
            session.channel.close()
            raise
        return session

    async def _is_better(self, candidate: Session) -> bool:
        current = self.session
        if current is None:
            return True
        if current.alive and not candidate.healthy:
            return False
        if candidate.cluster == current.cluster:
            return True
        if not current.alive and time.monotonic() - current.heard_at > _ORPHAN_SECONDS:
            return True
        servable = table_records.servable_apps(candidate.records)
        kept = table_records.servable_apps(current.records) & {
            name for kind, name in candidate.records if kind == "app"
        }
        return bool(servable) and kept <= servable and await self._reaches_replicas(candidate)

    async def _reaches_replicas(self, candidate: Session) -> bool:
        replicas = table_records.of_kind(candidate.records, "replica")
        one_per_host = {record["host"]: (id, record["port"]) for id, record in replicas.items()}
        secrets = self.secrets(candidate)
        attempts = await asyncio.gather(
            *(
                dial_replica(id, host, port, secrets, self._require_tls)
                for host, (id, port) in one_per_host.items()
            ),
            return_exceptions=True,
        )
        failures = [attempt for attempt in attempts if not isinstance(attempt, Channel)]
        for attempt in attempts:
            if isinstance(attempt, Channel):
                attempt.close()
        if failures:
            problem = f"its cluster's replicas cannot be reached: {failures[0]}"
            self._note(addresses.join(*candidate.address), problem)
        return not failures

    def _adopt(self, session: Session) -> None:
        changes = table_records.difference(self.records, session.records)
        if self.session is not None:
            self.session.listener = None
            self.session.channel.close()
            logger.info("Now following the bridge at %s.", addresses.join(*session.address))
        self._problems.pop(addresses.join(*session.address), None)
        self.session = session
        session.listener = self._on_message
        self.send(self._subscription)
        self._on_changes(changes)

    def _on_message(self, message: Mapping[str, Any]) -> None:
        if message["type"] == "changes":
            self._on_changes(message["changes"])
        elif message["type"] == "beat":
            self._on_shares(message["shares"])

    def _note(self, name: str, problem: str) -> None:
        if self._problems.get(name) != problem:
            if len(self._problems) > 100:
                self._problems.clear()
            self._problems[name] = problem
            logger.info("Waiting for the bridge at %s: %s", name, problem)
