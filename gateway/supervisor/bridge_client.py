"""Follows the first bridge that works, and keeps its last table while none does."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gateway.base import addresses
from gateway.base.errors import UserError
from gateway.base.request import Address
from gateway.control.messages import (
    FromBridge,
    FullTable,
    Heartbeat,
    Hello,
    Observations,
    Reader,
    Subscribe,
    TableChanges,
    ToBridge,
    encode,
)
from gateway.control.records import Change, DeploymentKey, Snapshot, parse_changes
from gateway.wire.channel import MAX_CONTROL_BLOCK, Channel
from gateway.wire.handshake import HandshakeError, VersionMismatch, bridge_key, dial
from gateway.wire.link import dial_replica

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 1.0
_DIAL_SECONDS = 2.0
_TABLE_SECONDS = 3.0
_SILENCE_SECONDS = 5.0
_LOOK_AROUND_SECONDS = 2.0
_RETRY_SECONDS = 0.25
# A bridge that has lost its controller for this long gives way to one that has not.
_STALE_SECONDS = 15.0
# With no bridge for this long, another cluster is taken even if it cannot serve yet.
_ORPHAN_SECONDS = 10.0


class BridgeName:
    """A bridge's name. It is looked up again and again, because an upgrade moves it."""

    def __init__(self, host: str, port: int) -> None:
        self.host = host
        self.addresses: list[Address] = []  # the last answer, which outlasts a DNS outage
        self._port = port
        self._lookup: asyncio.Task[Any] | None = None

    async def look_up(self) -> None:
        # A lookup holds a thread and cannot be cancelled, so a slow one is resumed, not repeated.
        self._lookup = lookup = self._lookup or asyncio.create_task(
            asyncio.to_thread(socket.getaddrinfo, self.host, self._port, type=socket.SOCK_STREAM)
        )
        await asyncio.wait([lookup], timeout=_LOOKUP_SECONDS)
        if not lookup.done():
            raise TimeoutError("its name is slow to resolve")
        self._lookup = None
        try:
            self.addresses = sorted({(str(found[4][0]), self._port) for found in lookup.result()})
        except UnicodeError:
            raise UserError(f"{self.host!r} is not a host name; correct --bridge.") from None


class BridgeConnection:
    """One connection to one bridge, with that bridge's table."""

    def __init__(self, address: Address, channel: Channel, wake: Callable[[], None]) -> None:
        self.address = address
        self.channel = channel
        self.table = Snapshot()
        self.secret: str | None = None
        self.heard_at = time.monotonic()
        self.contact_at = time.monotonic()
        self.has_table = asyncio.Event()
        self.on_message: Callable[[FromBridge], None] | None = None
        channel.start(Reader(FromBridge, self._on_message), wake)

    @property
    def alive(self) -> bool:
        return not self.channel.closed and time.monotonic() - self.heard_at < _SILENCE_SECONDS

    @property
    def healthy(self) -> bool:
        return self.alive and time.monotonic() - self.contact_at < _STALE_SECONDS

    @property
    def cluster(self) -> str | None:
        return self.table.options.cluster if self.table.options else None

    def send(self, message: ToBridge) -> None:
        self.channel.send(encode(message))

    def _on_message(self, message: FromBridge) -> None:
        self.heard_at = time.monotonic()
        if isinstance(message, Hello):
            self.secret = message.secret
        if isinstance(message, Observations):
            self.table.apply(parse_changes(message.changes))
        if isinstance(message, FullTable | TableChanges):
            message.changes = list(parse_changes(message.changes))
            self.table.apply(message.changes)
            self.has_table.set()
        if isinstance(message, FullTable | Heartbeat) and message.contact_age is not None:
            self.contact_at = self.heard_at - message.contact_age
        if self.on_message is not None:
            self.on_message(message)


class BridgeClient:
    """Every gateway prefers the same bridge, so that one bridge sees all the demand for a key.

    The first name says which cluster to serve. During an upgrade the others may list bridges of
    both clusters, so they lead to another cluster only when this one has no bridge left.
    """

    def __init__(
        self,
        bridges: Sequence[Address],
        tokens: Sequence[str],
        gateway_id: str,
        require_tls: bool,
        on_changes: Callable[[Sequence[Change]], None],
        on_shares: Callable[[dict[str, float]], None],
    ) -> None:
        self.connection: BridgeConnection | None = None
        self.warnings: list[str] = []  # about the bridges that have another protocol version
        self._names = [BridgeName(*bridge) for bridge in bridges]
        self._stranded = True  # whether the last look found no healthy bridge
        self._tokens = tokens
        self._require_tls = require_tls
        self._on_changes = on_changes
        self._on_shares = on_shares
        self._subscription = Subscribe(gateway_id, deployments=())
        self._wake = asyncio.Event()
        self._problems: dict[str, str] = {}

    @property
    def table(self) -> Snapshot:
        return self.connection.table if self.connection else Snapshot()

    def secrets(self, connection: BridgeConnection) -> Sequence[str]:
        """What link keys are derived from."""
        return [connection.secret] if connection.secret else self._tokens

    def subscribe(self, deployments: Sequence[DeploymentKey]) -> None:
        """Ask for these deployments in the table too, besides those that the bridge finds."""
        self._subscription.deployments = deployments
        self.send(self._subscription)

    def send(self, message: ToBridge) -> None:
        if self.connection is not None and self.connection.alive:
            self.connection.send(message)

    async def run(self) -> None:
        try:
            while True:
                self._wake.clear()
                await self._look_for_better()
                settled = self.connection is not None and self.connection.alive
                pause = _LOOK_AROUND_SECONDS if settled else _RETRY_SECONDS
                timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
                await self._wake.wait()
                timer.cancel()
        finally:
            if self.connection is not None:
                self.connection.channel.close()

    async def _look_for_better(self) -> None:
        leaders, *standbys = await asyncio.gather(*map(self._resolve, self._names))
        candidates = list(dict.fromkeys(itertools.chain(leaders, *standbys)))
        refusals, mismatches = [], []
        for address in candidates:
            current = self.connection
            if current and current.address == address and current.alive:
                if current.healthy:
                    break
                continue
            try:
                candidate = await self._open(address)
            except (OSError, asyncio.TimeoutError) as error:
                name = addresses.join(*address)
                if isinstance(error, VersionMismatch):
                    # This is not fatal: in a rolling upgrade, the matching bridge comes later.
                    mismatches.append(f"The bridge at {name} {error}; run one release on both.")
                elif isinstance(error, HandshakeError):
                    refusals.append(f"The bridge at {name} {error}.")
                self._note(name, str(error) or "it does not answer, or has no table yet")
                continue
            with contextlib.ExitStack() as unless_adopted:
                unless_adopted.callback(candidate.channel.close)
                if await self._is_better(candidate, address in leaders or self._stranded):
                    unless_adopted.pop_all()
                    self._adopt(candidate)
                    break
        self.warnings = mismatches
        self._stranded = self.connection is None or not self.connection.healthy
        if self.connection is None and refusals and len(refusals) == len(candidates):
            raise UserError(refusals[0])

    async def _resolve(self, name: BridgeName) -> list[Address]:
        try:
            await name.look_up()
        except OSError as error:
            self._note(name.host, str(error))
        return name.addresses

    async def _open(self, address: Address) -> BridgeConnection:
        keys = [bridge_key(token) for token in self._tokens or [""]]
        opening = dial(*address, keys, MAX_CONTROL_BLOCK, require_tls=self._require_tls)
        connection = BridgeConnection(
            address, await asyncio.wait_for(opening, _DIAL_SECONDS), self._wake.set
        )
        connection.send(self._subscription)
        try:
            await asyncio.wait_for(connection.has_table.wait(), _TABLE_SECONDS)
        except BaseException:
            connection.channel.close()
            raise
        return connection

    async def _is_better(self, candidate: BridgeConnection, may_change_cluster: bool) -> bool:
        current = self.connection
        if current is None:
            return True
        if current.alive and not candidate.healthy:
            return False
        if candidate.cluster == current.cluster:
            # A bridge that has just started may know less, and there is no hurry.
            return not current.healthy or (
                current.table.servable_apps() <= candidate.table.servable_apps()
            )
        if not may_change_cluster:
            return False
        if not current.alive and time.monotonic() - current.heard_at > _ORPHAN_SECONDS:
            return True
        # An upgrade may start the new cluster with no capacity, and take it from the old one.
        servable = candidate.table.servable_apps() - candidate.table.paused_apps()
        kept = current.table.servable_apps() - current.table.paused_apps()
        kept &= candidate.table.apps.keys()
        return bool(servable) and kept <= servable and await self._reaches_replicas(candidate)

    async def _reaches_replicas(self, candidate: BridgeConnection) -> bool:
        """Half of each deployment's will do, or one bad node would hold up an upgrade."""
        replicas = candidate.table.replicas
        secrets = self.secrets(candidate)
        problems: dict[str, OSError] = {}

        async def try_host(host: str, replica_id: str) -> None:
            port = replicas[replica_id].port
            try:
                (await dial_replica(replica_id, host, port, secrets, self._require_tls)).close()
            except OSError as error:
                problems[host] = error

        one_per_host = {record.host: id for id, record in replicas.items()}
        await asyncio.gather(*itertools.starmap(try_host, one_per_host.items()))
        margins = Counter[Any]()
        for record in replicas.values():
            margins[record.deployment] += -1 if record.host in problems else 1
        if min(margins.values(), default=0) >= 0:
            return True
        host = min(problems)
        problem = f"its cluster's replicas cannot be reached ({host}: {problems[host]})"
        self._note(addresses.join(*candidate.address), problem)
        return False

    def _adopt(self, connection: BridgeConnection) -> None:
        name = addresses.join(*connection.address)
        changes = connection.table.changes_since(self.table)
        if self.connection is not None:
            self.connection.on_message = None
            self.connection.channel.close()
            whose = "" if connection.cluster == self.connection.cluster else ", in another cluster"
            logger.info("Now following the bridge at %s%s.", name, whose)
        self._problems.pop(name, None)
        self.connection = connection
        connection.on_message = self._on_message
        self.send(self._subscription)
        self._on_changes(changes)

    def _on_message(self, message: FromBridge) -> None:
        if isinstance(message, TableChanges):
            self._on_changes(message.changes)
        elif isinstance(message, Heartbeat):
            self._on_shares(message.shares)

    def _note(self, name: str, problem: str) -> None:
        if self._problems.get(name) != problem:
            if len(self._problems) > 100:
                self._problems.clear()
            self._problems[name] = problem
            logger.info("Waiting for the bridge at %s: %s", name, problem)
