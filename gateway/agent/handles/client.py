"""The caller's end: takes calls from Serve's handles, and keeps links to the callees."""

import asyncio
import random
import sys
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from ...ray_compat.handles.hook import HandleEndpoint, callee_of
from ...ray_compat.handles.replica import LocalReplica
from ...ray_compat.handles.result import StreamResult, UnaryResult
from ...ray_compat.handles.router import (
    CalleeReplica,
    HandleCounters,
    HandleRequest,
    ServeRouter,
    came_through_a_gateway,
    log_fault,
    router_of,
)
from ...ray_compat.handles.values import NotCarried
from ...routing.pool import Pool, PoolConfig
from ...routing.replica import Endpoint, Locality, Replica, RoutingContext
from ...wire.channel import Channel
from ...wire.link import Links, dial_replica
from ...wire.receipts import ReceiptReader
from ..call import logger
from ..stats import by_callee, count_not_carried
from ..threads import Mailbox
from .outgoing import Arguments, GrpcArguments, OutgoingCall

_TICK = 0.5  # seconds between checks of the callees and their links
_IDLE_SECONDS = 300.0
# A new replica gets its agent a moment after it starts. One that stays without an agent would get
# no calls, so after this long all of its deployment's calls go through Serve's router.
_GRACE_SECONDS = 5.0
# The pause before a replica is asked for its endpoint again doubles from the first to the longest.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 8.0


class Interceptor:
    """Decides for each `.remote()` whether the link takes it. Runs on the thread that calls."""

    def __init__(self, replica: LocalReplica, encrypted: bool) -> None:
        self.takes_all_traffic = False  # and not only the requests that came through a gateway
        self._replica = replica
        self._encrypted = encrypted
        self._clients: dict[asyncio.AbstractEventLoop, HandleClient] = {}

    def take(
        self, handle: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Any, Any] | None:
        """Returns the call's result and Serve's metadata, or None to leave the call to Serve."""
        try:
            if not (self.takes_all_traffic or came_through_a_gateway()):
                raise NotCarried("other_traffic")
            router = router_of(handle, self._replica.user_loop)
            client = self._clients.get(router.loop) or self._clients.setdefault(
                router.loop, HandleClient(router.loop, self._replica, self._encrypted)
            )
            request = HandleRequest(handle, arguments, keywords)
            encoded = (
                Arguments(arguments, keywords)
                if request.grpc is None
                else GrpcArguments(request.grpc, arguments, keywords)
            )
            call = OutgoingCall(client, router, request, encoded)
            cls = StreamResult if request.is_streaming else UnaryResult
            result = cls(call.inbox, call, self._replica, call.request_id)
            self._replica.open_calls.add(request.parent, call)
        except NotCarried as error:
            count_not_carried(callee_of(handle), error.reason)
            return None
        except Exception:
            log_fault()
            count_not_carried(callee_of(handle), "unsupported")
            return None
        client.post(call.start)
        return result, request.metadata

    def retire(self) -> None:
        for client in list(self._clients.values()):
            client.retired = True


class HandleClient:
    """The calls and links that belong to one loop of Serve's routers."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, replica: LocalReplica, encrypted: bool
    ) -> None:
        self.replica = replica
        self.counters = HandleCounters()
        self.post = Mailbox(loop, self._run_all, same_thread=False).post
        self._unflushed: set[Channel] | None = None  # while it runs a batch of jobs
        self.retired = False  # it gets no new calls, and closes its links once the last has ended
        self._loop = loop
        self._encrypted = encrypted
        self._callees: dict[Any, Callee] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def callee(self, router: ServeRouter) -> "Callee":
        callee = self._callees.get(router.key)
        if callee is None:
            if not self._callees:
                self._loop.call_later(_TICK, self._tick)
            callee = self._callees[router.key] = Callee(router, self._encrypted)
        callee.used_at = time.monotonic()
        return callee

    def send(self, channel: Channel, frame: Any) -> None:
        """Within a batch of jobs, frames are written at its end, not on the loop's next turn."""
        if self._unflushed is None:
            channel.send(frame)
        else:
            channel.add(frame)
            self._unflushed.add(channel)

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _tick(self) -> None:
        now = time.monotonic()
        try:
            self.counters.flush()
            for key, callee in list(self._callees.items()):
                if callee.is_idle and (self.retired or now - callee.used_at > _IDLE_SECONDS):
                    self._callees.pop(key).close()
                    continue
                callee.check(now)
                if reason := callee.why_unusable():
                    for call in list(callee.pool.queue):
                        assert isinstance(call, OutgoingCall)
                        call.divert(reason)
                self._avoid_deadlock(callee)
        finally:
            if self._callees:
                self._loop.call_later(_TICK, self._tick)

    def _avoid_deadlock(self, callee: "Callee") -> None:
        """A request may wait for a queued call while its own unread streams hold every slot."""
        queued = (call for call in callee.pool.queue if isinstance(call, OutgoingCall))
        for parent_id in {call.parent_id for call in queued}:
            for sibling, _ in self.replica.open_calls.of_request(parent_id):
                assert isinstance(sibling, OutgoingCall)
                sibling.read_ahead(callee)

    def _run_all(self, jobs: list[Callable[[], None]]) -> None:
        channels = self._unflushed = set()
        for job in jobs:
            try:
                job()
            except Exception:
                logger.exception("The gateway's agent failed in a handle call.")
        self._unflushed = None
        for channel in channels:
            channel.flush()


@dataclass
class Member:
    """One replica in Serve's list, and how far we are in learning its endpoint."""

    info: CalleeReplica
    replica: Replica | None = None  # once its endpoint is known
    usable_at: float = field(default_factory=time.monotonic)  # when last usable, or first listed
    asking: asyncio.Task[None] | None = None
    ask_at: float = 0.0
    blocked_address: str = ""  # where it listens, if that could not be reached
    pause: float = _FIRST_PAUSE


class CalleeLinks(Links):
    """Each replica has a secret of its own for handle calls."""

    def __init__(self, require_tls: bool) -> None:
        super().__init__()
        self.require_tls = require_tls
        self.secret_by_id: dict[str, str] = {}

    def secrets_for(self, replica: Replica) -> list[str]:
        return [self.secret_by_id.get(replica.id, "")]

    async def dial(self, replica: Replica) -> tuple[Channel, ReceiptReader]:
        channel, receipts = await super().dial(replica)
        channel.allow_attachments()
        return channel, receipts


class Callee:
    """One deployment that this replica calls: its pool, and a link to each of its replicas.

    The list of replicas is the one that Serve's router keeps, so it needs no gateway and no bridge.
    """

    def __init__(self, router: ServeRouter, requires_tls: bool) -> None:
        context = RoutingContext(time.monotonic, random.random, Locality(router.node, router.zone))
        self.pool = Pool(*router.callee, context, set())
        # `max_queued_requests` counts for each handle, so Serve's router checks it, not the pool.
        self.pool.configure(PoolConfig(max_queued=sys.maxsize))
        self.open_calls = 0
        self.used_at = time.monotonic()
        self._router = router
        self.links = CalleeLinks(requires_tls)
        self._members: dict[str, Member] = {}
        self._listed: Any = None
        self._has_unusable_replica = False  # for longer than `_GRACE_SECONDS`

    @property
    def is_idle(self) -> bool:
        """A cancelled call has ended for its caller, but holds a slot until its handler stops."""
        return not (self.open_calls or any(replica.inflight for replica in self.links.by_replica))

    def why_unusable(self) -> str:
        """Why the link cannot take a call now, or "". First catches up with Serve's replicas."""
        try:
            listed = self._router.replica_list()
            if listed is not self._listed or len(listed) != len(self._members):
                self._follow_list()
                self._listed = listed
        except Exception:
            log_fault()
            return "unsupported"
        if not self._has_unusable_replica:
            for replica in self.pool.replicas.values():
                if replica.usable:
                    return ""
        replicas = [member.replica for member in self._members.values()]
        if self._blocked_address() or any(r and not (r.usable or r.stopping) for r in replicas):
            return "unreachable"
        return "no_agent" if replicas else "no_replica"

    def info_of(self, replica: Replica) -> CalleeReplica:
        return self._members[replica.id].info

    def check(self, now: float) -> None:
        """Called twice a second."""
        self.links.check()
        by_callee[self._router.callee].unreachable = self._blocked_address()
        self._has_unusable_replica = False
        for member in self._members.values():
            if member.replica is not None and member.replica.usable:
                member.usable_at = now
            else:
                self._has_unusable_replica |= now - member.usable_at > _GRACE_SECONDS
                # Ask again only if the callee has been used since the last question.
                if self.open_calls or self.used_at > member.ask_at - member.pause:
                    self._ask(member, now)

    def close(self) -> None:
        self.links.close()
        by_callee[self._router.callee].unreachable = ""
        for member in self._members.values():
            if member.asking is not None:
                member.asking.cancel()

    def _blocked_address(self) -> str:
        return max((member.blocked_address for member in self._members.values()), default="")

    def _follow_list(self) -> None:
        listed = {info.id: info for info in self._router.replicas()}
        for replica_id in self._members.keys() - listed.keys():
            member = self._members.pop(replica_id)
            self.links.secret_by_id.pop(replica_id, None)
            if member.asking is not None:
                member.asking.cancel()
            if member.replica is not None:
                self.pool.drop_replica(replica_id)
        for replica_id, info in listed.items():
            if replica_id not in self._members:
                self._members[replica_id] = Member(info)
                self._ask(self._members[replica_id], time.monotonic())
            member = self._members[replica_id]
            member.info = info
            if member.replica is not None:
                self._put(member, member.replica.port)

    def _ask(self, member: Member, now: float) -> None:
        if member.asking is None and now >= member.ask_at:
            member.asking = asyncio.create_task(self._learn_endpoint(member))

    async def _learn_endpoint(self, member: Member) -> None:
        try:
            endpoint = await self._reachable_endpoint(member)
        finally:
            member.asking = None
            member.pause = min(member.pause * 2, _LONGEST_PAUSE)
            member.ask_at = time.monotonic() + member.pause
        secrets, replica = self.links.secret_by_id, member.replica
        if endpoint is None:
            if replica is not None:
                self.pool.drop_replica(replica.id)
                member.replica = None
            return
        if replica is not None:
            if not replica.stopping and secrets[replica.id] == endpoint.secret:
                return  # Its link is dialling already.
            self.pool.drop_replica(replica.id)
        secrets[member.info.id] = endpoint.secret
        member.pause = _FIRST_PAUSE
        self._put(member, endpoint.port)

    async def _reachable_endpoint(self, member: Member) -> HandleEndpoint | None:
        """A replica joins the pool only after a trial connection, so a firewall delays no call."""
        info, require_tls = member.info, self.links.require_tls
        endpoint = await info.ask_for_endpoint()
        if endpoint is None or (require_tls and not endpoint.encrypted):
            member.blocked_address = ""
            return None
        try:
            trial = await dial_replica(
                info.id, info.host, endpoint.port, [endpoint.secret], require_tls
            )
        except OSError as error:
            host = f"[{info.host}]" if ":" in info.host else info.host
            if not member.blocked_address:
                logger.warning(
                    "Handle calls to %s stay with Serve's router: %s:%d cannot be reached (%s).",
                    *(self.pool.name, host, endpoint.port, error),
                )
            member.blocked_address = f"{host}:{endpoint.port}"
            return None
        trial.close()
        member.blocked_address = ""
        return endpoint

    def _put(self, member: Member, port: int) -> None:
        info = member.info
        endpoint = Endpoint(info.host, port, info.capacity, info.node, info.zone, info.models)
        self.pool.put_replica(info.id, endpoint)
        member.replica = self.pool.replicas[info.id]
