"""One worker's link, as the agent sees it. Runs on the system loop."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..wire import frames
from ..wire.channel import Channel
from ..wire.receipts import ReceiptWriter
from .call import Call, logger
from .grpc_call import GrpcCall
from .http_call import HttpCall, WebSocketCall
from .llm_call import LlmCall

if TYPE_CHECKING:
    from .agent import Agent

# A worker that neither uses nor returns a grant loses it after this long.
_GRANT_SECONDS = 1.0


class Peer:
    is_gateway = True
    # The kinds of call that this peer may open. No kind that a gateway may open unpickles.
    kinds: Mapping[str, Callable[..., Call]] = {
        cls.kind: cls for cls in (HttpCall, WebSocketCall, GrpcCall, LlmCall)
    }

    def __init__(self, agent: "Agent", channel: Channel, stopped: bool = False) -> None:
        self.channel = channel
        self.calls: dict[int, Call] = {}  # by stream; the agent removes those that end
        self.limit = 0  # its `max_per_replica`, if it has one
        self._agent = agent
        self._admission = agent.admission
        self._slots = agent.context.adapter.slots
        self._grant: asyncio.TimerHandle | None = None  # its expiry, while a slot is held for it
        self._receipts: ReceiptWriter | None = None
        self._last_stream = self._offered = 0
        self._stopped = self._takes_standby = False
        agent.peers.add(self)
        if stopped or self._slots.is_stopping:
            self.stop()
        self.offer_standby(agent.standby.places)
        channel.after_frames = agent.begin_calls
        channel.start(self._on_frame, self._on_close)

    def grant(self, more_room: bool) -> None:
        """This worker now holds a slot, until it uses or returns it, or the grant expires."""
        self._release_grant()
        self._grant = asyncio.get_running_loop().call_later(_GRANT_SECONDS, self._release_grant)
        self.channel.add(frames.encode(frames.build(frames.Grant, (self._slots.load, more_room))))
        self.channel.flush()

    def write_receipt(self, stream: int) -> None:
        """Call this before any user code runs for the stream, or for an earlier one."""
        if self._receipts is not None:
            self._receipts.write(stream)

    def stop(self) -> None:
        """Promise that no later stream starts, so that the worker can send those elsewhere."""
        if not self._stopped:
            self._agent.standby.refuse_all()
            self._stopped = True
            self._admission.leave_line(self)
            self._release_grant()
            self.channel.send(frames.encode(frames.Stopping(self._last_stream)))

    def offer_standby(self, places: int) -> None:
        # Handle calls get no standby, because their callers must count every call that waits.
        if self.is_gateway and (places or self._offered):
            self._offered = places
            self.channel.send(frames.encode(frames.Standby(places)))

    def refuse(self, stream: int) -> None:
        self.channel.send(frames.encode(frames.Refused(stream, self._slots.load)))
        self._admission.join_line(self)

    def fail(self, stream: int) -> None:
        """End a stream that holds no slot, as if its handler had raised."""
        self.channel.send(
            frames.encode_reply(stream, None, [], None, (self._slots.load, True, None))
        )

    def _on_frame(self, array: Sequence[Any]) -> None:
        frame = frames.decode(array)
        if type(frame) is frames.Open:
            self._open(frame)
        elif type(frame) is frames.Attachment:
            self._attach(frame)
        elif type(frame) is frames.Want:
            if not self._stopped:
                self._admission.join_line(self)
        elif type(frame) is frames.Return:
            self._release_grant()
        elif type(frame) is frames.Standby:
            self._takes_standby = bool(frame.places)
        elif type(frame) is frames.Limit:
            self.limit = int(frame.slots)
        elif type(frame) is frames.Receipts:
            if self._receipts is None and (sock := self._agent.take_connection(frame.greeting)):
                self._receipts = ReceiptWriter(sock)
                self._receipts.write(self._last_stream)
        # A stream with no call was refused, or has just ended.
        elif type(frame) is frames.Data and (call := self.calls.get(frame.stream)):
            call.unacked_bytes += len(frame.data)
            if call.unacked_bytes > frames.WINDOW:
                raise frames.ProtocolError("a stream overran its window")
            self._agent.on_user_loop(call.add_input, frame.data, frame.more)
        elif type(frame) is frames.Credit and (call := self.calls.get(frame.stream)):
            self._agent.on_user_loop(call.add_credit, int(frame.size))
        elif type(frame) is frames.Cancel and (call := self.calls.get(frame.stream)):
            self._agent.on_user_loop(call.hang_up, frame.interrupt)
        elif type(frame) is frames.Idle and (call := self.calls.get(frame.stream)):
            self._agent.free_slot(call)

    def _attach(self, frame: frames.Attachment) -> None:
        raise frames.ProtocolError("only a handle call has attachments")

    def _open(self, frame: frames.Open) -> None:
        if self._stopped:
            return
        stream, granted, kind, head, data, more = frame
        if stream <= self._last_stream:
            raise frames.ProtocolError("a stream id was used again")
        self._last_stream = stream
        make_call = self.kinds.get(kind)
        if make_call is None:
            logger.warning("Refused a call of the unknown kind %.40r.", kind)
            if granted:
                self._release_grant()
            self.fail(stream)
            return
        # Made before the slot is taken, so that a garbled frame cannot leak the slot.
        head, body = frames.decode_head(head), [data] if data else []
        call = make_call(self._agent.context, stream, head, body, more, len(data))
        if granted and self._grant is not None:
            self._grant.cancel()
            self._grant = None
        elif not self._admission.try_acquire(self.limit):
            if self._takes_standby and self._agent.standby.add(call, self):
                self.calls[stream] = call
            else:
                self.refuse(stream)
            return
        self.calls[stream] = call
        self._agent.start(call, self)

    def _release_grant(self) -> None:
        if self._grant is not None:
            self._grant.cancel()
            self._grant = None
            self._admission.release()

    def _on_close(self) -> None:
        self._agent.peers.discard(self)
        self._agent.standby.refuse_all()
        if self._receipts is not None:
            self._receipts.close()
        self._admission.leave_line(self)
        self._release_grant()
        for call in self.calls.values():
            self._abandon(call)

    def _abandon(self, call: Call) -> None:
        self._agent.on_user_loop(call.hang_up, True)
