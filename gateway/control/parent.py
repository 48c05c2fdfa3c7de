"""A child process's connection to its supervisor."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Generic, NoReturn, TypeVar

import msgspec

from gateway.base import logs
from gateway.base.errors import UserError
from gateway.control.messages import GaveUp
from gateway.wire.channel import MAX_CONTROL_BLOCK, Channel, encode_block

_PR_SET_PDEATHSIG = 1

B = TypeVar("B")


class Parent(msgspec.Struct, Generic[B]):
    pid: int
    control: int  # the descriptor of the socket to it
    descriptors: Sequence[int]  # all that the child inherits
    bootstrap: B

    async def connect(self) -> Channel:
        _, channel = await asyncio.get_running_loop().create_unix_connection(
            lambda: Channel(MAX_CONTROL_BLOCK), sock=socket.socket(fileno=os.dup(self.control))
        )
        return channel

    def give_up(self, error: UserError) -> NoReturn:
        message = msgspec.msgpack.encode(GaveUp(str(error)))
        os.write(self.control, encode_block([message], len(message)))
        sys.exit(1)


def read_parent(role: str, bootstrap: type[B]) -> Parent[B]:
    """Read what the supervisor sent on standard input, where no other process sees the secrets."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    parent = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Parent[bootstrap])  # type: ignore[valid-type]
    if os.getppid() != parent.pid:
        sys.exit(1)
    for descriptor in parent.descriptors:
        os.set_inheritable(descriptor, False)
    logs.configure(role)
    return parent


def guard_process_group() -> None:
    """Have all that this process starts killed when it ends, even if the supervisor is gone."""
    closes_with_us, _ = os.pipe()
    subprocess.Popen(["/bin/sh", "-c", f"read _; kill -9 -{os.getpid()}"], stdin=closes_with_us)
    os.close(closes_with_us)
