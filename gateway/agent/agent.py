"""Listens for workers, runs their calls, and reports the replica's load."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..ray_compat.load_report import LoadReport
from ..wire import blocks, frames
from ..wire.handshake import Listener
from .accounts import Accounts
from .admission import Admission
from .call import Call, Services
from .host import Host, logger
from .mailbox import Mailbox
from .peer import Peer
from .vitals import Vitals

_TICK = 0.25
_TICKS_PER_VITALS = 4

Job = tuple[Callable[..., None], tuple[Any, ...]]


class Agent:
    def __init__(self, host: Host, sock: socket.socket, identity: tuple[str, str] | None) -> None:
        self.port: int = sock.getsockname()[1]
        self.removed = False
        self.peers: set[Peer] = set()
        self._host = host
        one_loop = host.user_loop is host.system_loop
        self._inbox = Mailbox(host.user_loop, self._run_jobs, one_loop)
        self._outbox = Mailbox(host.system_loop, self._send_output, one_loop)
        self.services = Services(host, self._outbox.post, self._outbox.drain if one_loop else None)
        self._keys: dict[bytes, float] = {}
        self._lease = 0.0
        self._used_at = time.monotonic()
        self._running: set[Call] = set()
        self._busy_seconds = 0.0  # of the calls that ended since the last sample
        self._sampled_at = time.monotonic()
        self._report = LoadReport(
            host.replica._deployment_id,
            f"gateway-agent-{os.urandom(8).hex()}",
            host.replica._replica_id.to_full_id_str(),
        )
        self._accounts = Accounts(host)
        self._vitals = Vitals(host)
        self._listener = Listener(
            sock,
            lambda: self._keys,
            lambda channel: Peer(self, channel),
            blocks.MAX_LINK_BLOCK,
            identity,
        )
        self.admission = Admission(host, self._on_stopping)
        self._housekeeping = host.system_loop.create_task(self._keep_house())

    def renew(self, keys: Iterable[bytes], lease: float) -> None:
        """Keys expire only here, so they stay good for as long as every bridge is down."""
        now = self._used_at = time.monotonic()
        self._lease = lease
        self._keys = {key: at for key, at in self._keys.items() if now - at < lease}
        self._keys.update(dict.fromkeys(keys, now))

    def started(self, call: Call) -> None:
        self._running.add(call)
        self._inbox.post((call.begin, ()))
        self._accounts.started()

    def on_user_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        self._inbox.post((function, arguments))

    @staticmethod
    def _run_jobs(jobs: list[Job]) -> None:
        for function, arguments in jobs:
            function(*arguments)

    def _send_output(self, calls: list[Call]) -> None:
        ended_calls, channels = [], set()
        for call in calls:
            if call not in self._running:
                continue
            head, data, finish, ended, credit = call.take_output()
            channel = call.peer.channel
            channels.add(channel)
            end = None
            if ended:
                self._running.remove(call)
                del call.peer.calls[call.stream]
                self.admission.release()
                ended_calls.append(call)
                end = (self.admission.load, call.error is not None)
            elif credit:
                call.unacknowledged -= credit
                channel.add((frames.CREDIT, call.stream, credit))
            if head or data or finish or end:
                channel.add((frames.REPLY, call.stream, head, data, finish, end))
        for channel in channels:
            channel.flush()
        # Logs and metrics come after the write, so that no client waits for them.
        now = time.monotonic()
        for call in ended_calls:
            self._busy_seconds += now - max(call.started_at, self._sampled_at)
            self._accounts.ended(call, (now - call.started_at) * 1000)

    def _on_stopping(self) -> None:
        for peer in self.peers:
            peer.stop()

    async def _keep_house(self) -> None:
        ticks = 0
        while time.monotonic() - self._used_at < self._lease:
            await asyncio.sleep(_TICK)
            ticks += 1
            if self.peers or self._running:
                self._used_at = time.monotonic()
            try:
                self._accounts.settle()
                self._report_load()
                if ticks % _TICKS_PER_VITALS == 0:
                    self._send_vitals()
            except Exception:
                logger.exception("The gateway's agent could not report its load.")
        self.removed = True
        self._listener.close()
        self.admission.close()
        self._vitals.close()

    def _report_load(self) -> None:
        config = self._host.replica._deployment_config.autoscaling_config
        metrics = self._host.metrics
        # A replica that reports for itself already counts our calls.
        reports = config is not None and not metrics.should_collect_ongoing_requests()
        if not reports or self._report.sample_is_due(config):
            # The mean over the interval, since a glance would miss most short requests.
            now, since = time.monotonic(), self._sampled_at
            busy = self._busy_seconds + sum(now - max(c.started_at, since) for c in self._running)
            self._busy_seconds, self._sampled_at = 0.0, now
            if reports:
                self._report.add(busy / (now - since), config)
        if reports:
            self._report.push(metrics._controller_handle, config)

    def _send_vitals(self) -> None:
        vitals = self._vitals.sample()
        for peer in self.peers:
            peer.channel.send((frames.VITALS, 0, vitals, self.admission.load))
