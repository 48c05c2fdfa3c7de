"""Translates between a WebSocket's frames and the link's messages, for either side. No I/O."""

import logging

from websockets.exceptions import ProtocolError
from websockets.frames import Close, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from gateway.wire import messages

logger = logging.getLogger(__name__)

_MAX_REASON = 123
_DATA = (Opcode.TEXT, Opcode.BINARY, Opcode.CONT)


def sendable_close(code: int, reason: str) -> tuple[int, str]:
    """Some codes only describe a close, or are reserved, and may not be sent in a frame."""
    try:
        Close(code, "").check()
    except ProtocolError:
        logger.error("An application closed a WebSocket with the forbidden code %d.", code)
        code = CloseCode.INTERNAL_ERROR
    return int(code), reason.encode()[:_MAX_REASON].decode(errors="ignore")


class Framer:
    def __init__(self, side: Side, max_message: int | None) -> None:
        self.ending: tuple[int, str] | None = None  # the peer's close, or why we refuse its frames
        self.messages_received = 0
        self._protocol = Protocol(side, max_size=max_message)
        self._message = bytearray()
        self._kind: int | None = None  # of the message that has begun

    @property
    def is_open(self) -> bool:
        return self._protocol.state is State.OPEN

    @property
    def peer_has_closed(self) -> bool:
        return self._protocol.close_rcvd is not None

    @property
    def size(self) -> int:
        """The bytes of a message that is not yet whole."""
        return len(self._message) + len(self._protocol.reader.buffer)

    @property
    def in_message(self) -> bool:
        return self._kind is not None or bool(self._protocol.reader.buffer)

    def receive(self, data: bytes) -> bytes:
        """Returns the messages that `data` completes, encoded for the link."""
        protocol = self._protocol
        if self.ending is not None:
            return b""
        protocol.receive_data(data)
        whole = []
        for frame in protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in _DATA and self.ending is None:
                whole.append(self._add(frame))
        failure = protocol.close_sent if protocol.parser_exc is not None else None
        if self.ending is None and (close := protocol.close_rcvd or failure):
            self.ending = (close.code, close.reason)
        return b"".join(whole)

    def send(self, kind: int, payload: bytes) -> None:
        if self.is_open:
            (self._protocol.send_text if kind == messages.TEXT else self._protocol.send_binary)(
                payload
            )

    def send_close(self, code: int, reason: str) -> int:
        """Returns the code that is sent."""
        code, reason = sendable_close(code, reason)
        if self.is_open:
            self._protocol.send_close(code, reason)
        return code

    def send_ping(self) -> None:
        if self.is_open:
            self._protocol.send_ping(b"")

    def output(self) -> bytes:
        return b"".join(self._protocol.data_to_send())

    def discard(self) -> None:
        """Free the input now: the library's parser is in a cycle, which waits for the collector."""
        self.ending = self.ending or (CloseCode.ABNORMAL_CLOSURE, "")
        self._message, self._kind = bytearray(), None
        self._protocol.reader.discard()
        self._protocol.parser.close()

    def _add(self, frame: Frame) -> bytes:
        # The library's parser keeps its last frame for as long as the socket is quiet.
        payload, frame.data = frame.data, b""
        if frame.opcode is not Opcode.CONT:
            self._kind = messages.TEXT if frame.opcode is Opcode.TEXT else messages.BINARY
        if self._message or not frame.fin:
            self._message += payload
            if not frame.fin:
                return b""
            payload, self._message = self._message, bytearray()
        kind, self._kind = self._kind, None
        assert kind is not None
        if kind == messages.TEXT:
            try:
                str(payload, "utf-8")
            except UnicodeDecodeError:
                self.ending = (CloseCode.INVALID_DATA, "invalid UTF-8")
                self._protocol.fail(*self.ending)
                return b""
        self.messages_received += 1
        return messages.encode(kind, payload)
