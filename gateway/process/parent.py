"""A child's side of its tie to the supervisor."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import msgpack

from gateway.errors import UserError
from gateway.telemetry import logs
from gateway.wire.channel import Channel
from gateway.wire.frames import MAX_CONTROL_BLOCK, encode_block

_PR_SET_PDEATHSIG = 1


def read_orders(role: str) -> dict[str, Any]:
    """Orders come on standard input, where no other process can see the secrets in them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    orders: dict[str, Any] = msgpack.unpackb(sys.stdin.buffer.read(), use_list=False)
    if os.getppid() != orders["parent"]:
        sys.exit(1)
    for descriptor in orders["descriptors"]:
        os.set_inheritable(descriptor, False)
    logs.configure(role)
    return orders


def guard_process_group() -> None:
    """Have all that this process starts killed when it ends, even if the supervisor is gone."""
    closes_with_us, _ = os.pipe()
    subprocess.Popen(["/bin/sh", "-c", f"read _; kill -9 -{os.getpid()}"], stdin=closes_with_us)
    os.close(closes_with_us)


async def connect(orders: Mapping[str, Any]) -> Channel:
    _, channel = await asyncio.get_running_loop().create_unix_connection(
        lambda: Channel(MAX_CONTROL_BLOCK), sock=socket.socket(fileno=os.dup(orders["control"]))
    )
    return channel


def give_up(orders: Mapping[str, Any], error: UserError) -> NoReturn:
    message = msgpack.packb({"type": "gave up", "message": str(error)})
    os.write(orders["control"], encode_block([message], len(message)))
    sys.exit(1)
