"""Follows one cluster through the first bridge that works. Keeps the last table while none does."""

import asyncio
import contextlib
import itertools
import logging
import random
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
from gateway.control.records import Change, ClusterOptions, DeploymentKey, Snapshot, parse_changes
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
_ABANDONED_SECONDS = 20.0
_PROBE_SECONDS = 0.5
_PROBED_REPLICAS = 64


class BridgeName:
    """A bridge's name. It is looked up again and again, because an upgrade moves it."""

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port
        self.addresses: list[Address] = []  # the last answer, which outlasts a DNS outage
        self._lookup: asyncio.Task[Any] | None = None

    async def look_up(self) -> None:
        # A lookup holds a thread and cannot be cancelled, so a slow one is resumed, not repeated.
        self._lookup = lookup = self._lookup or asyncio.create_task(
            asyncio.to_thread(socket.getaddrinfo, self.host, self.port, type=socket.SOCK_STREAM)
        )
        await asyncio.wait([lookup], timeout=_LOOKUP_SECONDS)
        if not lookup.done():
            raise TimeoutError("its name is slow to resolve")
        self._lookup = None
        try:
            self.addresses = sorted({(str(found[4][0]), self.port) for found in lookup.result()})
        except UnicodeError:
            raise UserError(f"{self.host!r} is not a host name; correct --bridge.") from None


class BridgeConnection:
    """One connection to one bridge, with that bridge's table."""

    def __init__(self, address: Address, channel: Channel, wake: Callable[[], None]) -> None:
        self.address = address
        self.name = addresses.join(*address)
        self.channel = channel
        self.table = Snapshot()
        self.secret: str | None = None
        self.heard_at = time.monotonic()  # when we last heard the bridge
        self.contact_at = time.monotonic()  # when the bridge last heard Serve's controller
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
    def is_local(self) -> bool:
        return addresses.is_loopback(self.address[0])

    @property
    def session(self) -> str | None:
        """Ray's name for the cluster. One that is replaced by an upgrade gets a new name."""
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

    The bridges should all belong to one Ray cluster. It is left for another in two cases only: the
    first name has moved there, as in a RayService upgrade, or none of its replicas answers.
    """

    def __init__(
        self,
        bridges: Sequence[Address],
        on_changes: Callable[[Sequence[Change]], None],
        *,
        tokens: Sequence[str],
        gateway_id: str,
        require_tls: bool,
        on_shares: Callable[[], None],
        may_give_up: bool = True,
    ) -> None:
        """With `may_give_up`, `run` raises if every bridge refuses the first attempt."""
        self.connection: BridgeConnection | None = None
        self.require_tls = require_tls
        self.shares: dict[str, float] = {}  # this gateway's part of each rate limit
        self.warnings: list[str] = []  # about bridges that refuse this gateway, or are not listed
        self.has_tried = False  # whether the first search for a bridge has ended
        self.is_reachable = False  # a healthy bridge answers, or else a replica
        self._names: list[BridgeName] = []
        self._dropped: Address | None = None  # the bridge in use when a reload took its name away
        self._tokens = tokens
        self._on_changes = on_changes
        self._on_shares = on_shares
        self._may_give_up = may_give_up
        self._subscription = Subscribe(gateway_id, deployments=())
        self._wake = asyncio.Event()
        self._problems: dict[str, str] = {}
        self._last_to_answer = ""  # a replica's id
        self.set_bridges(bridges)

    @property
    def address(self) -> str | None:
        """That of the bridge which is connected now."""
        return self.connection.name if self.connection and self.connection.alive else None

    @property
    def is_abandoned(self) -> bool:
        """Whether the controller has been silent for so long that no new replica is expected."""
        connection = self.connection
        return connection is None or time.monotonic() - connection.contact_at > _ABANDONED_SECONDS

    @property
    def is_lost(self) -> bool:
        """Whether the cluster is gone. A bridge that only restarts is back before this holds."""
        return self.is_abandoned and not self.is_reachable

    @property
    def table(self) -> Snapshot:
        return self.connection.table if self.connection else Snapshot()

    def secrets(self, connection: BridgeConnection) -> Sequence[str]:
        """What link keys are derived from."""
        return [connection.secret] if connection.secret else self._tokens

    def set_bridges(self, bridges: Sequence[Address]) -> None:
        known = {(name.host, name.port): name for name in self._names}
        self._names = [known.get(bridge) or BridgeName(*bridge) for bridge in bridges]
        if self.connection is not None:
            dropped = (name for name in known.values() if name not in self._names)
            if any(self.connection.address in name.addresses for name in dropped):
                self._dropped = self.connection.address

    def subscribe(self, deployments: Sequence[DeploymentKey]) -> None:
        """Ask for these deployments in the table too, besides those that the bridge finds."""
        self._subscription.deployments = deployments
        self.send(self._subscription)

    def send(self, message: ToBridge) -> None:
        if self.connection is not None and self.connection.alive:
            self.connection.send(message)

    async def run(self) -> None:
        following = asyncio.create_task(self._follow_bridges())
        probing = asyncio.create_task(self._keep_probing())
        try:
            await asyncio.gather(following, probing)
        finally:
            # Before Python 3.12, `wait_for` can swallow a cancellation, so both get a second one.
            following.cancel()
            probing.cancel()
            if self.connection is not None:
                self.connection.channel.close()

    async def _follow_bridges(self) -> None:
        while True:
            self._wake.clear()
            await self._look_for_better()
            self.has_tried = True
            pause = _LOOK_AROUND_SECONDS if self.address else _RETRY_SECONDS
            timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
            await self._wake.wait()
            timer.cancel()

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
                self._log_once(name, str(error) or "it does not answer, or has no table yet")
                continue
            with contextlib.ExitStack() as unless_adopted:
                unless_adopted.callback(candidate.channel.close)
                if await self._is_better(candidate, leaders):
                    unless_adopted.pop_all()
                    self._adopt(candidate)
                    break
        self.warnings = mismatches + refusals
        # Traffic goes on after a mistyped address, so it would otherwise show only at a restart.
        in_use = self.connection.address if self.connection else None
        if self.address and in_use == self._dropped and in_use not in candidates:
            self.warnings.append(
                f"The bridge at {self.address} has left the file but is still in use, because "
                "none that replaces it can serve yet; check that cluster's bridges."
            )
        if self._may_give_up and not self.connection and 0 < len(refusals) == len(candidates):
            raise UserError(refusals[0])

    async def _resolve(self, name: BridgeName) -> list[Address]:
        try:
            await name.look_up()
        except OSError as error:
            self._log_once(name.host, str(error))
        return name.addresses

    async def _open(self, address: Address) -> BridgeConnection:
        keys = [bridge_key(token) for token in self._tokens or [""]]
        opening = dial(*address, keys, MAX_CONTROL_BLOCK, require_tls=self.require_tls)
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

    async def _is_better(self, candidate: BridgeConnection, leaders: Sequence[Address]) -> bool:
        """`leaders` are the addresses of the first name."""
        current = self.connection
        if current is None:
            return True
        if current.alive and not candidate.healthy:
            return False
        if candidate.session == current.session:
            # A bridge that has just started may know less, and there is no hurry.
            return not current.healthy or (
                current.table.servable_apps() <= candidate.table.servable_apps()
            )
        # An upgrade may start the new cluster with no capacity, and take it from the old one.
        servable = candidate.table.servable_apps() - candidate.table.paused_apps()
        if not self.is_reachable:
            return bool(servable) or self.is_abandoned
        if candidate.address not in leaders or (current.alive and current.address in leaders):
            return False
        kept = current.table.servable_apps() - current.table.paused_apps()
        kept &= candidate.table.apps.keys()
        return bool(servable) and kept <= servable and await self._reaches_replicas(candidate)

    async def _reaches_replicas(self, candidate: BridgeConnection) -> bool:
        """Half of each deployment's replicas are enough, or one bad node would block an upgrade."""
        replicas = candidate.table.replicas
        by_host = {record.host: id for id, record in replicas.items()}
        errors = await asyncio.gather(*(self._try_replica(candidate, r) for r in by_host.values()))
        problems = {host: error for host, error in zip(by_host, errors, strict=True) if error}
        margins = Counter[DeploymentKey]()
        for record in replicas.values():
            margins[record.deployment] += -1 if record.host in problems else 1
        if min(margins.values(), default=0) >= 0:
            return True
        host = min(problems)
        problem = f"its cluster's replicas cannot be reached ({host}: {problems[host]})"
        self._log_once(candidate.name, problem)
        return False

    async def _keep_probing(self) -> None:
        """Replicas can outlive their bridge and controller, so without those we dial replicas."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            if (connection := self.connection) is None:
                continue
            answers = connection.healthy or await self._anything_answers(connection)
            if connection is self.connection and answers != self.is_reachable:
                self.is_reachable = answers
                name = connection.name
                if answers:
                    logger.info("The cluster of the bridge at %s answers again.", name)
                else:
                    logger.warning("No replica answers in the cluster of the bridge at %s.", name)

    async def _anything_answers(self, connection: BridgeConnection) -> bool:
        replicas = connection.table.replicas
        if not await self._try_replica(connection, self._last_to_answer):
            return True
        sample = random.sample(list(replicas), min(len(replicas), _PROBED_REPLICAS))
        # An application that needs the fallback may have no agent, so then Serve's proxies count.
        proxy = (connection.table.options or ClusterOptions()).proxy
        needs_proxy = any(app.fallback for app in connection.table.apps.values())
        hosts = proxy.reachable_hosts(connection.is_local)[:_PROBED_REPLICAS] if needs_proxy else ()
        errors = await asyncio.gather(
            *(self._try_replica(connection, id) for id in sample),
            *(_try_port(host, proxy.moved.get(host, (proxy.http_port,))[0]) for host in hosts),
        )
        answered = (id for id, error in zip(sample, errors, strict=False) if not error)
        self._last_to_answer = next(answered, "")
        return not all(errors)

    async def _try_replica(self, connection: BridgeConnection, replica_id: str) -> str | None:
        """Why it cannot be reached, if it cannot."""
        if (record := connection.table.replicas.get(replica_id)) is None:
            return "it has left the table"
        secrets = self.secrets(connection)
        try:
            link = await dial_replica(
                replica_id, record.host, record.port, secrets, self.require_tls
            )
        except OSError as error:
            return str(error) or repr(error)
        link.close()
        return None

    def _adopt(self, connection: BridgeConnection) -> None:
        changes = connection.table.changes_since(self.table)
        if self.connection is not None:
            self.connection.on_message = None
            self.connection.channel.close()
            whose = "" if connection.session == self.connection.session else ", in another cluster"
            logger.info("Now following the bridge at %s%s.", connection.name, whose)
        self._problems.pop(connection.name, None)
        self.connection = connection
        self.is_reachable |= connection.healthy
        connection.on_message = self._on_message
        self.send(self._subscription)
        self._on_changes(changes)

    def _on_message(self, message: FromBridge) -> None:
        if isinstance(message, TableChanges):
            self._on_changes(message.changes)
        elif isinstance(message, Heartbeat):
            self.shares = message.shares
            self._on_shares()

    def _log_once(self, name: str, problem: str) -> None:
        if self._problems.get(name) != problem:
            if len(self._problems) > 100:
                self._problems.clear()
            self._problems[name] = problem
            logger.info("Waiting for the bridge at %s: %s", name, problem)


async def _try_port(host: str, port: int) -> str | None:
    """Why it cannot be reached, if it cannot."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), _DIAL_SECONDS)
    except (OSError, asyncio.TimeoutError) as error:
        return repr(error)
    writer.close()
    return None
