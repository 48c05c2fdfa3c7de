"""The supervisor's child processes, each of which is replaced when it dies."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from types import ModuleType

import msgspec

from gateway import bridge
from gateway.base.errors import UserError
from gateway.config.settings import TOKEN_VARIABLES, ClusterSettings
from gateway.control.messages import (
    BridgeBootstrap,
    FromChild,
    GaveUp,
    Reader,
    ServeAddresses,
    Started,
)
from gateway.control.parent import Parent
from gateway.wire.channel import MAX_CONTROL_BLOCK, Channel

logger = logging.getLogger(__name__)


_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_STABLE_SECONDS = 30.0  # a child that has run this long is restarted after the shortest pause
# Kubernetes signals a sidecar only after Ray has exited. A new bridge waits for that signal.
_EXPECTED_PAUSE = 5.0
STOP_SECONDS = 20.0  # how long a bridge has to stop, which is enough for a local cluster too


class ChildProcess:
    """A subclass says what to run. Failing before the first `Started` is fatal."""

    role: ModuleType  # the package whose `main.main` the child runs

    def __init__(self, name: str, descriptors: Sequence[int], hidden_variables: Sequence[str]):
        self.name = name
        self.restarts = 0
        self.started = asyncio.Event()
        self.channel: Channel | None = None
        self._descriptors = descriptors
        self._environment = {k: v for k, v in os.environ.items() if k not in hidden_variables}
        self._process: asyncio.subprocess.Process | None = None
        self._gave_up: GaveUp | None = None
        self._retiring = False

    def bootstrap(self) -> msgspec.Struct:
        raise NotImplementedError

    def on_spawn(self, channel: Channel) -> None:
        pass

    def on_message(self, message: FromChild) -> None:
        pass

    def on_exit(self) -> None:
        pass

    async def keep_running(self) -> None:
        pause = _FIRST_PAUSE
        while not self._retiring:
            spawned_at = time.monotonic()
            code = await self._run_once()
            if self._retiring:
                return
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            problem = self._gave_up.message if self._gave_up else f"The {self.name} {ending}."
            if not self.started.is_set() or (self._gave_up and self._gave_up.final):
                raise UserError(problem)
            if time.monotonic() - spawned_at > _STABLE_SECONDS:
                pause = _FIRST_PAUSE
            if self._gave_up and self._gave_up.expected:
                logger.warning("%s", problem)
                await asyncio.sleep(_EXPECTED_PAUSE)
            else:
                logger.error("%s Starting another in %g s.", problem, pause)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            self.restarts += 1

    def stop_replacing(self) -> None:
        self._retiring = True

    async def retire(self, timeout: float, terminate: bool = False) -> None:
        """Let it exit for good, and kill it after `timeout` seconds."""
        self.stop_replacing()
        if (process := self._process) is None:
            return
        try:
            if terminate and process.returncode is None:
                process.terminate()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), timeout)
        finally:
            self.kill()
        await process.wait()

    async def _run_once(self) -> int:
        ours, theirs = socket.socketpair()
        self._gave_up = None
        with theirs:
            descriptors = [theirs.fileno(), *self._descriptors]
            parent = Parent(os.getpid(), theirs.fileno(), descriptors, self.bootstrap())
            # A session of its own, so that Ctrl-C reaches only the supervisor.
            process = self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", self._program()),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=descriptors,
                env=self._environment,
                start_new_session=True,
            )
        if self._retiring:
            self.kill()
        assert process.stdin is not None
        process.stdin.write(msgspec.msgpack.encode(parent))
        process.stdin.close()
        _, channel = await asyncio.get_running_loop().create_unix_connection(
            lambda: Channel(MAX_CONTROL_BLOCK), sock=ours
        )
        closed = asyncio.Event()
        channel.start(Reader(FromChild, self._on_message), closed.set)
        self.channel = channel
        self.on_spawn(channel)
        code = await process.wait()
        self.kill()
        self._process = None
        # A `GaveUp` may still be unread.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(closed.wait(), 1)
        channel.abort()
        self.channel = None
        self.on_exit()
        return code

    def _program(self) -> str:
        # With `-m`, a gateway.py or random.py in the working directory would hide the real one.
        module = f"{self.role.__name__}.main"
        return f"import sys; sys.path[0] = {sys.path[0]!r}; from {module} import main; main()"

    def _on_message(self, message: FromChild) -> None:
        if isinstance(message, GaveUp):
            self._gave_up = message
            return
        self.on_message(message)
        if isinstance(message, Started):
            self.started.set()

    def kill(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


class BridgeProcess(ChildProcess):
    """The Ray driver. Its listening socket is ours, so the address outlives a restart."""

    role = bridge

    def __init__(
        self,
        sock: socket.socket,
        settings: ClusterSettings,
        tokens: Sequence[str],
        secret_variables: Sequence[str] = (),
    ) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UserError(
                "Ray is not installed here; install the cluster's version of ray[serve], or run "
                "`gateway bridge` on the cluster and use --bridge."
            )
        # A local cluster inherits the environment, and user code must not see our secrets.
        super().__init__("bridge", [sock.fileno()], [*TOKEN_VARIABLES, *secret_variables])
        self._environment["RAY_USAGE_STATS_ENABLED"] = "0"
        self._sock = sock
        self._settings = settings
        self._tokens = tokens
        self.serve_addresses = ServeAddresses()

    def bootstrap(self) -> BridgeBootstrap:
        return BridgeBootstrap(self._settings, self._tokens, self._sock.fileno())

    def on_message(self, message: FromChild) -> None:
        if not isinstance(message, Started):
            return
        self.serve_addresses = message.addresses
        if not message.own_cluster:
            # A restarted bridge waits for the cluster to come back. It must not deploy again,
            # because that would undo whatever has been deployed since.
            self._settings = dataclasses.replace(self._settings, deploy=None, cluster_timeout=0)
