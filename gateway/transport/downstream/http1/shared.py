"""What connections need from their server."""

from collections.abc import Callable
from typing import Any, Protocol

from gateway.base.errors import Failure
from gateway.base.stream import Handler
from gateway.transport.buffers import BufferAccount
from gateway.transport.downstream.http1.backlog import Turns
from gateway.transport.downstream.http1.write_buffer import WriteBatch


class Shared(Protocol):
    handler: Handler
    buffers: BufferAccount
    writes: WriteBatch
    turns: Turns
    on_refusal: Callable[[Failure], None]
    common_lines: bytes
    keep_alive: float
    draining: bool

    def forget(self, connection: Any) -> None: ...
