"""Listens for workers, runs their calls, and reports the replica's load. Runs on the system loop.

A call that gets a slot is passed to the user's loop. Whenever it has output, it is passed back to
`_send_output`, which writes its frames and, once the call has ended, frees its slot.
"""

import asyncio
import contextlib
import os
import socket
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..ray_compat.replica.adapter import ReplicaAdapter
from ..wire.channel import MAX_LINK_BLOCK, Channel
from ..wire.frames import Stats, encode
from ..wire.handshake import Listener
from .admission import Admission, StandbyQueue
from .call import ENDED, AgentContext, Call, MethodShape, logger
from .llm_call import ModelBackend
from .peer import Peer
from .stats import ReplicaStats
from .threads import Mailbox

_TICK = 0.25
_TICKS_PER_STATS = 4

_NONBLOCK: int = getattr(socket, "SOCK_NONBLOCK", 0)

Job = tuple[Callable[..., None], tuple[Any, ...]]  # a function and its arguments

_listeners: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Bootstrap(NamedTuple):
    """What a bridge tells an agent when it installs or renews it."""

    host: str
    ports: tuple[int, int] | None  # the first and the last to try, or None for any
    keys: Sequence[bytes]  # a worker must prove that it holds one
    identity: tuple[str, str] | None  # a certificate and its key in PEM, or None for plaintext
    lease: float  # seconds that an unused agent, or a key that is not renewed, lasts
    grpc_methods: Mapping[str, MethodShape]  # by path
    link_handles: str = "off"  # or "auto" or "all", as the option applies to this replica

    @classmethod
    def decode(cls, fields: Mapping[str, Any]) -> "Bootstrap":
        """It travels as plain mappings, because the replica lacks the bridge's classes."""
        methods = {path: MethodShape(**shape) for path, shape in fields["grpc_methods"].items()}
        return cls(**fields)._replace(grpc_methods=methods)


class Agent:
    def __init__(
        self,
        adapter: ReplicaAdapter,
        model: ModelBackend,
        sock: socket.socket,
        identity: tuple[str, str] | None,
    ) -> None:
        self.port: int = sock.getsockname()[1]
        close_in_forks(sock)
        self.removed = False
        self.peers: set[Peer] = set()
        self.on_removed: Callable[[], None] = lambda: None
        # The keys for handle calls, which no gateway has. Each maps to what accepts its channels.
        self.entries: dict[bytes, Callable[[Channel], object]] = {}
        self._adapter = adapter
        self._slots = adapter.slots
        self._serve_metrics = adapter.serve_metrics
        one_loop = adapter.user_loop is adapter.system_loop
        self._to_user_loop = Mailbox(adapter.user_loop, _run_jobs, one_loop)
        output = Mailbox(adapter.system_loop, self._send_output, one_loop)
        self.context = AgentContext(adapter, model, output.post, output.drain if one_loop else None)
        self._keys: dict[bytes, float] = {}  # when each was last renewed
        self._lease = 0.0
        self._used_at = time.monotonic()
        self._running: dict[Call, Peer] = {}  # each holds a slot
        self._idle: set[Call] = set()  # the running calls that have given up their slots
        self._starting: list[Call] = []  # running calls that `begin_calls` has yet to begin
        self._last_starting: dict[Peer, int] = {}  # the highest stream among them
        self._busy_seconds = 0.0  # of the calls that ended since the last sample
        self._sampled_at = time.monotonic()
        self._is_stopping = False
        self._stats = ReplicaStats(adapter)
        self._listener = Listener(sock, self._all_keys, self._accept, MAX_LINK_BLOCK, identity)
        self.take_connection = self._listener.take_over
        self.admission = Admission(adapter.slots, self._on_stopping)
        self.standby = StandbyQueue(adapter.slots, self.admission, self.start, self._offer_standby)
        self._ticking = adapter.system_loop.create_task(self._tick_until_unused())

    def renew(self, bootstrap: Bootstrap) -> None:
        """Keys expire only here, so they stay good for as long as every bridge is down."""
        now = self._used_at = time.monotonic()
        self._lease = bootstrap.lease
        self._keys = {key: at for key, at in self._keys.items() if now - at < self._lease}
        self._keys.update(dict.fromkeys(bootstrap.keys, now))
        # Replaced and not updated, because the user's loop reads it.
        self.context.grpc_methods = {**self.context.grpc_methods, **bootstrap.grpc_methods}

    def start(self, call: Call, peer: Peer) -> None:
        """Run a call that holds a slot, from the next `begin_calls`, which must follow at once.

        `_send_output` frees the slot when the call has ended.
        """
        self._running[call] = peer
        self._starting.append(call)
        if call.stream > self._last_starting.get(peer, 0):
            self._last_starting[peer] = call.stream
        self._serve_metrics.record_start()

    def begin_calls(self) -> None:
        """One receipt covers all of a worker's calls that start together."""
        if self._starting:
            for peer, stream in self._last_starting.items():
                peer.write_receipt(stream)
            self._last_starting.clear()
            calls, self._starting = self._starting, []
            self._to_user_loop.post((_begin_all, (calls,)))

    def free_slot(self, call: Call) -> None:
        """Let a running call go on without its slot."""
        if call in self._running and call not in self._idle:
            self._idle.add(call)
            self.admission.release()

    def on_user_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        self._to_user_loop.post((function, arguments))

    def _all_keys(self) -> tuple[bytes, ...]:
        return (*self._keys, *self.entries)

    def _accept(self, channel: Channel) -> None:
        if entry := self.entries.get(channel.key):
            entry(channel)
        else:
            Peer(self, channel)

    def _send_output(self, calls: list[Call]) -> None:
        ended_calls, channels = [], set()
        for call in calls:
            peer = self._running.get(call)
            if peer is None:
                continue
            call.posted = False  # Cleared first, so that later output posts the call again.
            channel = peer.channel
            channels.add(channel)
            end = None
            if call.state is ENDED:
                del self._running[call], peer.calls[call.stream]
                if call in self._idle:
                    self._idle.remove(call)
                else:
                    self.admission.release()
                ended_calls.append((call, peer))
                if self.standby.waiting:
                    self.standby.fill()
                end = (
                    self._slots.load,
                    call.has_failed(),
                    None if call.finished else call.log_fields,
                )
            try:
                call.send_output(channel, end)
            except (ValueError, TypeError, OverflowError) as error:
                logger.error("The response to %s cannot be sent: %s", call.head.route, error)
                call.unsendable = True
                self.on_user_loop(call.hang_up, True)
            if call.unsendable and end:
                peer.fail(call.stream)
        self.begin_calls()  # The freed slots may have gone to calls on standby.
        for channel in channels:
            channel.flush()
        # Logs and metrics come after the write, so that no client waits for them.
        if ended_calls:
            self._record_ends(ended_calls)
            if self._is_stopping:
                self._serve_metrics.flush()

    def _record_ends(self, calls: list[tuple[Call, Peer]]) -> None:
        serve_metrics, now = self._serve_metrics, time.monotonic()
        logs_access, since_sample = serve_metrics.logs_access(), now - self._sampled_at
        for call, peer in calls:
            seconds = now - call.started_at
            self.standby.observe(seconds)
            if peer.is_gateway:
                # No worker reports the time on standby as queued, so the autoscaler hears it here.
                self._busy_seconds += min(seconds + call.waited, since_sample)
            ms = seconds * 1000
            # The traceback refers to the call, so keeping the error would make a cycle.
            error, call.error = call.error, None
            if error is None and not logs_access:
                serve_metrics.record_success(call.head.route, ms)
                continue
            try:
                serve_metrics.record_end(call.serve_request, error, call.status, ms)
            except Exception:
                logger.exception("Could not record a request to %s.", call.head.route)

    def _on_stopping(self) -> None:
        for peer in self.peers:
            peer.stop()
        self._is_stopping = True
        self._serve_metrics.flush()

    def _offer_standby(self, places: int) -> None:
        for peer in self.peers:
            peer.offer_standby(places)

    async def _tick_until_unused(self) -> None:
        ticks = 0
        while time.monotonic() - self._used_at < self._lease:
            await asyncio.sleep(_TICK)
            ticks += 1
            if any(peer.is_gateway for peer in (*self.peers, *self._running.values())):
                self._used_at = time.monotonic()
            try:
                self._serve_metrics.flush()
                self._adapter.report_load(self._take_mean_load)
                if ticks % _TICKS_PER_STATS == 0:
                    self._send_stats()
                    self.standby.review()
            except Exception:
                logger.exception("The gateway's agent could not report its load.")
        self.removed = True
        self.on_removed()
        self._listener.close()
        self.admission.close()
        self._stats.close()

    def _take_mean_load(self) -> float:
        """The mean number of running calls since the last sample.

        A count at one instant would miss most short calls. Handle calls are left out because, as
        in Serve, their callers report them.
        """
        now, since = time.monotonic(), self._sampled_at
        running = (call for call, peer in self._running.items() if peer.is_gateway)
        busy = self._busy_seconds + sum(now - max(call.started_at, since) for call in running)
        self._busy_seconds, self._sampled_at = 0.0, now
        return busy / (now - since)

    def _send_stats(self) -> None:
        frame = encode(Stats(self._stats.sample(), self._slots.load))
        for peer in self.peers:
            peer.channel.send(frame)


def _begin_all(calls: list[Call]) -> None:
    for call in calls:
        call.begin()


def _run_jobs(jobs: list[Job]) -> None:
    """A batch holds many calls' jobs, so one that raises must not stop the rest."""
    for function, arguments in jobs:
        try:
            function(*arguments)
        except Exception:
            logger.exception("The gateway's agent failed in one call.")


def close_in_forks(listener: socket.socket) -> None:
    """Keep a listener, and the connections that it accepts, out of processes that user code forks.

    A child's copy of a link's socket would keep the link open after the replica's death, and its
    requests would hang. `exec` closes the copies, but the bare fork of `multiprocessing` does not.
    """
    _listeners.add(listener)


def _after_fork() -> None:
    ports = {_tcp_port(listener.fileno()) for listener in _listeners} - {None}
    if not ports:
        return
    # Each descriptor is replaced and not closed. Its socket object lives on in the child, and would
    # later close whichever file had taken over the number.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if _tcp_port(descriptor) in ports:
            os.dup2(null, descriptor, inheritable=False)
    os.close(null)


def _tcp_port(descriptor: int) -> int | None:
    with contextlib.suppress(OSError, ValueError):  # It is closed, or is not a socket.
        # Told that it is non-blocking, Python leaves alone the mode, which the parent shares.
        sock = socket.socket(type=socket.SOCK_STREAM | _NONBLOCK, fileno=descriptor)
        try:
            is_tcp = sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
            if is_tcp and sock.family in (socket.AF_INET, socket.AF_INET6):
                return int(sock.getsockname()[1])
        finally:
            sock.detach()
    return None


os.register_at_fork(after_in_child=_after_fork)
