"""One worker's link, as the agent sees it. Runs on the system loop."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..wire import frames
from ..wire.channel import Channel
from .admission import Admission
from .call import Call, Services
from .grpc_call import GrpcCall
from .http_call import HttpCall, WebSocketCall
from .llm_call import LlmCall

_KINDS: dict[str, type[Call]] = {
    "http": HttpCall,
    "websocket": WebSocketCall,
    "grpc": GrpcCall,
    "llm": LlmCall,
}
_GRANT_SECONDS = 1.0


class Owner(Protocol):
    admission: Admission
    services: Services
    peers: set["Peer"]

    def started(self, call: Call) -> None: ...

    def on_user_loop(self, function: Callable[..., None], *arguments: Any) -> None: ...


class Peer:
    def __init__(self, owner: Owner, channel: Channel) -> None:
        self.channel = channel
        self.calls: dict[int, Call] = {}
        self._owner = owner
        self._admission = owner.admission
        self._grant: asyncio.TimerHandle | None = None
        self._last_stream = 0
        self._stopped = False
        owner.peers.add(self)
        if self._admission.stopping:
            self.stop()
        channel.start(self._on_frame, self._on_close)

    def grant(self, more_room: bool) -> None:
        self._return_grant()
        self._grant = asyncio.get_running_loop().call_later(_GRANT_SECONDS, self._return_grant)
        self.channel.add((frames.GRANT, 0, self._admission.load, more_room))
        self.channel.flush()

    def stop(self) -> None:
        """Promise that no later stream starts, so that the worker can send those elsewhere."""
        if not self._stopped:
            self._stopped = True
            self._admission.leave_line(self)
            self._return_grant()
            self.channel.send((frames.STOPPING, self._last_stream))

    def _on_frame(self, frame: Sequence[Any]) -> None:
        kind = frame[0]
        if kind == frames.OPEN:
            self._open(*frame[1:7])
        elif kind == frames.WANT and not self._stopped:
            self._admission.join_line(self)
        elif kind == frames.RETURN:
            self._return_grant()
        elif (call := self.calls.get(frame[1])) is None:
            return  # It was refused, or has just ended.
        elif kind == frames.DATA:
            call.unacknowledged += len(frame[2])
            if call.unacknowledged > frames.WINDOW:
                raise frames.ProtocolError("a stream overran its window")
            self._owner.on_user_loop(call.add_input, frame[2], frame[3])
        elif kind == frames.CREDIT:
            self._owner.on_user_loop(call.add_credit, int(frame[2]))
        elif kind == frames.CANCEL:
            self._owner.on_user_loop(call.hang_up, frame[2])

    def _open(
        self, stream: int, granted: bool, kind: str, head: Sequence[Any], data: bytes, more: bool
    ) -> None:
        if self._stopped:
            return
        if stream <= self._last_stream:
            raise frames.ProtocolError("a stream id was used again")
        self._last_stream = stream
        if len(head) < frames.HEAD_FIELDS:
            raise frames.ProtocolError("a request's head is cut short")
        # Made before the slot is taken, so that a garbled frame cannot leak the slot.
        body = [data] if data else []
        call = _KINDS[kind](self._owner.services, self, stream, head, body, more, len(data))
        if granted and self._grant is not None:
            self._grant.cancel()
            self._grant = None
        elif not self._admission.try_acquire():
            self.channel.send((frames.REFUSED, stream, self._admission.load))
            self._admission.join_line(self)
            return
        self.calls[stream] = call
        self._owner.started(call)

    def _return_grant(self) -> None:
        if self._grant is not None:
            self._grant.cancel()
            self._grant = None
            self._admission.release()

    def _on_close(self) -> None:
        self._owner.peers.discard(self)
        self._admission.leave_line(self)
        self._return_grant()
        for call in self.calls.values():
            self._owner.on_user_loop(call.hang_up, True)
