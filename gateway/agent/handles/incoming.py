"""The callee's end: the only kind of call that unpickles, and the only peer that may open one."""

import asyncio
from collections import deque
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import msgpack

from ...ray_compat.handles import values
from ...ray_compat.handles.grpc_transport import grpc_transport_of
from ...ray_compat.handles.replica import LocalReplica
from ...ray_compat.handles.values import Large, NotCarried
from ...wire import messages
from ...wire.channel import Channel
from ...wire.frames import Attachment, HandleDetails
from ..call import AgentContext, Call
from ..peer import Peer
from ..threads import iterate_in_thread
from . import ERROR, KIND, LARGE_VALUE, TICKET, VALUE

if TYPE_CHECKING:
    from ..agent import Agent

_UNLIMITED = 1 << 62


class IncomingCall(Call):
    kind: ClassVar[Any] = KIND

    def __init__(self, replica: LocalReplica, attached: list[bytes], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._attached = attached  # the large buffers of its arguments
        self._methods = replica.methods
        self._pending = replica.pending_results
        self._details = HandleDetails(*self.head.details or ())
        self.is_streaming = self._details.is_streaming

    @property
    def method_name(self) -> str:
        return self.head.method

    def prepare(self) -> None:
        self._serve_request = values.decode_metadata(self._details.request)
        self._grpc = grpc_transport_of(self._serve_request)

    async def serve(self) -> None:
        methods, request = self._methods, self.serve_request
        methods.name_client(request)
        try:
            arguments, keywords = self._decode_arguments(await self.read_all())
            if self.is_streaming:
                await self._stream(arguments, keywords)
            else:
                await self._send(await methods.call(request, arguments, keywords), False)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            encoded = (self._grpc or methods).encode_error(_as_raised_by_serve(error))
            await self.write(messages.encode(ERROR, encoded), False)
            raise

    def on_link_closed(self) -> None:
        """As in Serve, a call outlives its caller. A stream does not, for it may have no end."""
        self.add_credit(_UNLIMITED)
        self.hang_up(self.is_streaming or self.more_input)

    def _decode_arguments(self, body: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        fields, attached, self._attached = msgpack.unpackb(body), self._attached, []
        attachments = iter(attached)
        if (grpc := self._grpc) is None:
            decode: Any = values.decode
            if attached:
                decode = partial(values.decode_outline, attachments=attachments)
            positional, keywords = fields
            return tuple(map(decode, positional)), {n: decode(v) for n, v in keywords.items()}
        places, *parts = fields
        positional, keywords, *results = [values.restore(part, attachments) for part in parts]
        positional = list(grpc.decode_arguments(positional))
        keywords = grpc.decode_arguments(keywords)
        for place, result in zip(places, results, strict=True):
            (keywords if isinstance(place, str) else positional)[place] = grpc.decode(result)
        return tuple(positional), keywords

    async def _stream(self, arguments: Any, keywords: Any) -> None:
        methods, request = self._methods, self.serve_request
        if start := methods.threaded_generator(request, arguments, keywords):
            items = iterate_in_thread(start)
        else:
            items = await methods.generate(request, arguments, keywords)
        async with aclosing(items):
            async for item in items:
                await self._send(item, True)
        await self.write(b"", False)

    async def _send(self, value: Any, more: bool) -> None:
        try:
            encoded = self._grpc.encode(value) if self._grpc else values.encode(value)
        except NotCarried:
            await self._send_through_ray(value)
            await self.write(b"", more)
        else:
            if isinstance(encoded, Large):
                await self._send_large(encoded, more)
            else:
                await self.write(messages.encode(VALUE, encoded), more)

    async def _send_large(self, value: Large, more: bool) -> None:
        """Attachments leave whole, so they may overdraw the credit. The next value then waits."""
        while self._credit <= 0 and not self.client_left:
            await self.changed()
        if self._attachments is None:
            self._attachments = deque()
        self._attachments += value.attachments
        count = len(value.attachments).to_bytes(4, "big")
        await self.write(messages.encode(LARGE_VALUE, count + value.outline), more)
        self._credit -= sum(map(len, value.attachments))

    async def _send_through_ray(self, value: Any) -> None:
        """The call keeps its slot until the value is fetched, so the replica cannot stop first."""
        fetched = False
        user_loop = asyncio.get_running_loop()

        async def hand_over() -> Any:
            nonlocal fetched
            fetched = True
            user_loop.call_soon_threadsafe(self.add_credit, 0)  # This wakes the loop below.
            return value

        ticket = self._pending.add(hand_over)
        try:
            await self.write(messages.encode(TICKET, ticket.encode()), True)
            while not fetched and not self.client_left:
                await self.changed()
        finally:
            if self.client_left:
                self._pending.withdraw(ticket)


def _as_raised_by_serve(error: BaseException) -> BaseException:
    """Serve runs each call inside an async generator, which turns one exception into another."""
    if not isinstance(error, StopAsyncIteration):
        return error
    replacement = RuntimeError("async generator raised StopAsyncIteration")
    replacement.__cause__ = error
    return replacement


class HandlePeer(Peer):
    """A link from another replica."""

    is_gateway = False

    def __init__(
        self, replica: LocalReplica, agent: "Agent", channel: Channel, stopped: bool
    ) -> None:
        self.kinds = {KIND: self._make_call}
        self._replica = replica
        self._attached: dict[int, list[bytes]] = {}  # for the one stream that is about to open
        channel.allow_attachments()
        super().__init__(agent, channel, stopped)

    def _attach(self, frame: Attachment) -> None:
        self._attached = {frame.stream: [*self._attached.get(frame.stream, ()), frame.data]}

    def _make_call(self, context: AgentContext, stream: int, *arguments: Any) -> Call:
        attached = self._attached.pop(stream, [])
        return IncomingCall(self._replica, attached, context, stream, *arguments)

    def _abandon(self, call: Call) -> None:
        assert isinstance(call, IncomingCall)
        self._agent.on_user_loop(call.on_link_closed)
