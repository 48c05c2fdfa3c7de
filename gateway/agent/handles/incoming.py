"""The callee's end: the only kind of call that unpickles, and the only peer that may open one."""

import asyncio
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import msgpack

from ...ray_compat.handles.entry import HandleEntry
from ...ray_compat.handles.offers import Offers
from ...ray_compat.handles.values import NotCarried, decode, encode
from ...wire import messages
from ...wire.channel import Channel
from ...wire.frames import HandleDetails
from ..call import Call
from ..peer import Peer
from ..threads import iterate_in_thread
from .messages import ERROR, KIND, OFFER, VALUE

if TYPE_CHECKING:
    from ..agent import Agent

_UNLIMITED = 1 << 62


class IncomingCall(Call):
    kind: ClassVar[Any] = KIND

    def __init__(self, entry: HandleEntry, offers: Offers, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._entry = entry
        self._offers = offers
        self._details = HandleDetails(*self.head.details or ())
        self.is_streaming = self._details.is_streaming

    @property
    def method_name(self) -> str:
        return self.head.method

    def prepare(self) -> None:
        self._serve_request = self._entry.read_request(self._details.request)

    async def serve(self) -> None:
        entry, request = self._entry, self.serve_request
        entry.name_client(request)
        try:
            encoded, encoded_keywords = msgpack.unpackb(await self._read_all())
            arguments = tuple(map(decode, encoded))
            keywords = {name: decode(value) for name, value in encoded_keywords.items()}
            if self.is_streaming:
                await self._stream(arguments, keywords)
            else:
                await self._send(await entry.call(request, arguments, keywords), False)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            await self.write(messages.encode(ERROR, entry.encode_error(error)), False)
            raise

    def on_link_closed(self) -> None:
        """As in Serve, a call outlives its caller. A stream does not, for it may have no end."""
        self.add_credit(_UNLIMITED)
        self.hang_up(self.is_streaming or self.more_input)

    async def _read_all(self) -> bytes:
        pieces = []
        while piece := await self.read():
            pieces.append(piece)
        if piece is None:
            raise asyncio.CancelledError
        return b"".join(pieces)

    async def _stream(self, arguments: Any, keywords: Any) -> None:
        entry, request = self._entry, self.serve_request
        if start := entry.threaded_generator(request, arguments, keywords):
            items = iterate_in_thread(start)
        else:
            items = await entry.generate(request, arguments, keywords)
        async with aclosing(items):
            async for item in items:
                await self._send(item, True)
        await self.write(b"", False)

    async def _send(self, value: Any, more: bool) -> None:
        try:
            message = messages.encode(VALUE, encode(value))
        except NotCarried:
            await self._offer(value)
            message = b""
        await self.write(message, more)

    async def _offer(self, value: Any) -> None:
        """The call keeps its slot until the value is claimed, so the replica cannot stop first."""
        claimed = False
        user_loop = asyncio.get_running_loop()

        async def hand_over() -> Any:
            nonlocal claimed
            claimed = True
            user_loop.call_soon_threadsafe(self.add_credit, 0)  # which ends `changed`
            return value

        token = self._offers.add(hand_over)
        try:
            await self.write(messages.encode(OFFER, token.encode()), True)
            while not claimed and not self.client_left:
                await self.changed()
        finally:
            if self.client_left:
                self._offers.withdraw(token)


class HandlePeer(Peer):
    """Another replica's link."""

    is_gateway = False

    def __init__(
        self, entry: HandleEntry, offers: Offers, agent: "Agent", channel: Channel, stopped: bool
    ) -> None:
        self.kinds = {KIND: partial(IncomingCall, entry, offers)}
        super().__init__(agent, channel, stopped)

    def _abandon(self, call: Call) -> None:
        assert isinstance(call, IncomingCall)
        self._agent.on_user_loop(call.on_link_closed)
