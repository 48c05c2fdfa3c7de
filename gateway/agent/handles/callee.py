"""One deployment that this replica calls: its pool, and a link to each of its replicas.

The list of replicas is the one that Serve's router keeps, so it needs no gateway and no bridge.
"""

import asyncio
import random
import sys
import time
from typing import Any

from ...ray_compat.handles.router import CalleeReplica, Router, log_fault
from ...routing.pool import Pool, PoolConfig
from ...routing.replica import Endpoint, Locality, Replica, RoutingContext
from ...wire.link import Links

# A new replica gets its agent a moment after it starts. One that stays without would get no
# calls, so after this long they all go through Serve's router.
_GRACE_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 8.0


class Member:
    """One replica in Serve's list. Each has a secret of its own, and so its own `Links`."""

    def __init__(self, info: CalleeReplica) -> None:
        self.info = info
        self.links = Links()
        self.replica: Replica | None = None  # once its entry is known
        self.usable_at = time.monotonic()  # last, or when it was first listed
        self.asking: asyncio.Task[None] | None = None
        self.ask_at = 0.0
        self.pause = _FIRST_PAUSE


class Callee:
    def __init__(self, router: Router, requires_tls: bool) -> None:
        context = RoutingContext(time.monotonic, random.random, Locality(router.node, router.zone))
        self.pool = Pool(*router.callee, context, set())
        # The limit is Serve's, which counts for each handle.
        self.pool.configure(PoolConfig(max_queued=sys.maxsize))
        self.open_calls = 0
        self.used_at = time.monotonic()
        self._router = router
        self._requires_tls = requires_tls
        self._members: dict[str, Member] = {}
        self._leaving: list[Member] = []  # no longer listed, with a link that is still open
        self._listed: Any = None
        self._leaves_one_out = False

    @property
    def is_idle(self) -> bool:
        """A cancelled call has ended for its caller, but holds a slot until its handler stops."""
        members = (*self._members.values(), *self._leaving)
        replicas = (replica for member in members for replica in member.links.by_replica)
        return not self.open_calls and not any(replica.inflight for replica in replicas)

    def obstacle(self) -> str:
        """Why the link cannot take a call now, if it cannot."""
        try:
            listed = self._router.replica_list()
            if listed is not self._listed or len(listed) != len(self._members):
                self._follow_list()
                self._listed = listed
        except Exception:
            log_fault()
            return "unsupported"
        if not self._leaves_one_out:
            for replica in self.pool.replicas.values():
                if replica.usable:
                    return ""
        replicas = [member.replica for member in self._members.values()]
        if any(replica and not replica.usable and not replica.stopping for replica in replicas):
            return "unreachable"
        return "no_agent" if replicas else "no_replica"

    def member(self, replica: Replica) -> Member:
        return self._members[replica.id]

    def check(self, now: float) -> None:
        """Called twice a second."""
        self._leaves_one_out = False
        for member in self._members.values():
            member.links.check()
            if member.replica is not None and member.replica.usable:
                member.usable_at = now
            else:
                self._leaves_one_out |= now - member.usable_at > _GRACE_SECONDS
                if self.open_calls or self.used_at > member.ask_at - member.pause:
                    self._ask(member, now)
        for member in self._leaving:
            member.links.check()
        self._leaving = [member for member in self._leaving if member.links.by_replica]

    def close(self) -> None:
        for member in (*self._members.values(), *self._leaving):
            member.links.close()
            if member.asking is not None:
                member.asking.cancel()

    def _follow_list(self) -> None:
        listed = {info.id: info for info in self._router.replicas()}
        for replica_id in self._members.keys() - listed.keys():
            member = self._members.pop(replica_id)
            self._leaving.append(member)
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
            member.asking = asyncio.create_task(self._learn_entry(member))

    async def _learn_entry(self, member: Member) -> None:
        try:
            entry = await member.info.ask_for_entry()
        finally:
            member.asking = None
            member.pause = min(member.pause * 2, _LONGEST_PAUSE)
            member.ask_at = time.monotonic() + member.pause
        requires_tls, replica = self._requires_tls, member.replica
        if entry is None or (requires_tls and not entry.encrypted):
            if replica is not None:
                self.pool.drop_replica(replica.id)
                member.replica = None
            return
        if replica is not None:
            if not replica.stopping and member.links.secrets == [entry.secret]:
                return  # Its link is dialling already.
            self.pool.drop_replica(replica.id)
        member.links.secrets, member.links.require_tls = [entry.secret], requires_tls
        member.pause = _FIRST_PAUSE
        self._put(member, entry.port)

    def _put(self, member: Member, port: int) -> None:
        info = member.info
        endpoint = Endpoint(info.host, port, info.capacity, info.node, info.zone, info.models)
        self.pool.put_replica(info.id, endpoint)
        member.replica = self.pool.replicas[info.id]
