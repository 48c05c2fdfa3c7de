"""The link's frames, and the buffer that cuts a request's body into them.

On the wire a frame is a msgpack array: its type's number, then its fields. Readers skip unknown
types and ignore extra fields. docs/architecture.md shows how frames follow each other.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple, get_args

# Bytes that may be in flight on one stream, in each direction.
WINDOW: Final = 1024 * 1024
# Bodies travel in pieces, so that one large body cannot hold up the link's other streams.
PIECE: Final = 512 * 1024
# From this size, copying a piece costs more than the write that a bulk block needs.
BULK_PIECE: Final = 32 * 1024
# Smaller pieces are joined, because each object costs far more memory than a few bytes.
_JOIN_BELOW = 1024
# The worker relays a frame's chunks in one go, while its other requests wait.
CHUNKS_PER_REPLY: Final = 256

Header = tuple[bytes, bytes]
Address = tuple[str, int]

# The parts of a `Reply`. They are plain tuples, which cost less, so readers unpack them by name.
ResponseHead = tuple[int, Sequence[Header]]  # status, headers
Finish = tuple[float, float, dict[str, Any] | None]  # handler_seconds, standby_seconds, log_fields
End = tuple[int, bool, dict[str, Any] | None]  # load, failed, log_fields if there was no `Finish`
EXCEPTION: Final = "exception"  # the log field with the type of what the handler raised


class ProtocolError(Exception):
    """The peer sent something that breaks the protocol."""


class RequestHead(NamedTuple):
    method: str  # for gRPC, the call's path
    route: str
    request_id: str
    model_id: str
    session_id: str
    headers: Sequence[Header]
    client: Address | None
    server: Address | None
    version: str
    scheme: str
    root_path: str  # from here on, as in an ASGI scope
    path: str
    raw_path: bytes
    query: bytes
    details: Sequence[Any] | None  # the fields of the class below that fits this kind of call


class HttpDetails(NamedTuple):
    may_lack_handler: bool  # if the deployment has no `__call__`, answer 404 and do not fail


class GrpcDetails(NamedTuple):
    """What grpcio's context says of the client. Without TLS, only `peer` is set."""

    peer: str
    auth_context: Mapping[str, Sequence[bytes]] | None = None
    identities: Sequence[bytes] | None = None
    identity_key: str | None = None


class ModelDetails(NamedTuple):
    method: str  # of the model's server, such as "chat"
    model: str
    leg: str = ""  # "prefill" or "decode", if the gateway runs those as two calls
    handoff_size: int = 0  # decode's body starts with this many bytes that prefill answered


class HandleDetails(NamedTuple):
    request: bytes  # Serve's metadata of the call, pickled
    is_streaming: bool


# Worker to agent


class Open(NamedTuple):
    stream: int
    granted: bool  # it uses the slot that a `Grant` holds
    kind: str  # of call: http, websocket, grpc, llm or handle
    head: RequestHead
    data: bytes
    more: bool


class Data(NamedTuple):
    stream: int
    data: bytes
    more: bool


class Cancel(NamedTuple):
    stream: int
    interrupt: bool  # cancel the handler, or only tell it that the client left


class Idle(NamedTuple):
    """The stream will stay open and do next to nothing, so it gives up its slot."""

    stream: int


class Want(NamedTuple):
    """Puts the worker in line for a `Grant`."""


class Return(NamedTuple):
    """Gives back a `Grant` that found no request."""


class Limit(NamedTuple):
    """The worker's requests may start only while fewer slots than this are taken, by any caller."""

    slots: int  # 0 for no limit


class Receipts(NamedTuple):
    """Names the worker's second connection, on which the agent is to write its receipts."""

    greeting: bytes  # that the agent's listener sent on it


# Both ways


class Credit(NamedTuple):
    stream: int
    size: int


class Standby(NamedTuple):
    """The agent offers places where requests can wait for a slot. The worker echoes it, or 0."""

    places: int


class Attachment(NamedTuple):
    """A large part of a handle call's value. It comes whole, before the frame that refers to it."""

    stream: int
    data: bytes


# Agent to worker. `load` is the number of the replica's slots that are taken, by any caller.


class Reply(NamedTuple):
    stream: int
    head: ResponseHead | None  # only in a stream's first reply
    data: bytes
    finish: Finish | None  # the response is complete, though the handler may still run
    end: End | None  # the handler has returned, and its slot is free
    # If `data` holds several chunks that the client can tell apart: the sizes of all but the last.
    sizes: Sequence[int] | None = None


class Refused(NamedTuple):
    """No user code ran. Also puts the worker in line for a `Grant`."""

    stream: int
    load: int


class Grant(NamedTuple):
    load: int
    more_room: bool  # other slots are free too


class Stopping(NamedTuple):
    last_stream: int  # the last that may have started


class Stats(NamedTuple):
    stats: dict[str, float]
    load: int


# A type's number is its place here, so add new ones at the end.
Frame = (Open | Data | Cancel | Want | Return | Credit | Reply) | (
    Refused | Grant | Stopping | Stats | Standby | Receipts | Idle | Limit | Attachment
)

NUMBERS: Final[dict[type[Frame], int]] = {cls: n for n, cls in enumerate(get_args(Frame), 1)}
_CLASSES: Final = {number: (cls, len(cls._fields)) for cls, number in NUMBERS.items()}
_OPEN, _REPLY = NUMBERS[Open], NUMBERS[Reply]
_HEAD_FIELDS: Final = len(RequestHead._fields)

# `build(Reply, (...))` is `Reply(...)` at half the cost, for the frames that every request needs.
build: Final = tuple.__new__


def encode(frame: Frame) -> tuple[Any, ...]:
    return (NUMBERS[type(frame)], *frame)


def encode_open(
    stream: int, granted: bool, kind: str, head: tuple[Any, ...], data: bytes, more: bool
) -> tuple[Any, ...]:
    """`encode(Open(...))` without the objects in between. `head` has a `RequestHead`'s fields."""
    return (_OPEN, stream, granted, kind, head, data, more)


def encode_reply(
    stream: int,
    head: ResponseHead | None,
    chunks: list[bytes],
    finish: Finish | None,
    end: End | None,
) -> tuple[Any, ...]:
    sizes = [*map(len, chunks[:-1])] if len(chunks) > 1 else None
    return (_REPLY, stream, head, b"".join(chunks), finish, end, sizes)


def decode(array: Any) -> Frame | None:
    """Returns None for an unknown type. An `Open`'s head needs `decode_head`."""
    try:
        known = _CLASSES.get(array[0])
    except (TypeError, LookupError):
        raise ProtocolError("a frame does not start with its type") from None
    if known is None:
        return None
    cls, size = known
    if type(array) is not tuple or len(array) <= size:
        raise ProtocolError(f"a {cls.__name__} frame lacks some of its fields")
    return build(cls, array[1 : size + 1])


def decode_head(array: Any) -> RequestHead:
    if not isinstance(array, tuple) or len(array) < _HEAD_FIELDS:
        raise ProtocolError("a request's head lacks some of its fields")
    return build(RequestHead, array[:_HEAD_FIELDS])


class SendBuffer:
    """A request's body on its way to an agent, cut into pieces that fit the stream's window.

    It keeps what it has sent until the agent accepts the request, so that a retry can send it too.
    """

    __slots__ = ("_credit", "_cut", "_sent", "_unsent", "complete", "end_sent", "size")

    def __init__(self) -> None:
        self.size = 0  # of what is unsent
        self.complete = False  # the client has sent all of it
        self.end_sent = False
        self._unsent: deque[bytes] = deque()
        self._cut = 0  # bytes that were taken from the first unsent piece, which keeps them alive
        self._sent: list[bytes] | None = []  # for `rewind`; at most one window
        self._credit = WINDOW

    @property
    def held_bytes(self) -> int:
        """The bytes that it keeps in memory, whether sent or not."""
        kept = WINDOW - self._credit if self._sent else 0
        return self.size + max(kept, self._cut)

    def add(self, data: bytes, end_stream: bool) -> None:
        if data:
            _append(self._unsent, data)
            self.size += len(data)
        self.complete = end_stream

    def take_first(self) -> bytes:
        """What may travel in the frame that opens the stream."""
        if self._unsent and len(self._unsent[0]) < BULK_PIECE:
            return self.take()
        self.end_sent = self.complete and not self._unsent
        return b""

    def can_send(self) -> bool:
        return not self.end_sent and (self._credit > 0 if self._unsent else self.complete)

    def take(self) -> bytes:
        piece = self._unsent.popleft() if self._unsent else b""
        size = min(self._credit, PIECE)
        if len(piece) > size:
            # Views, so that cutting a large message does not copy the rest of it each time.
            view: Any = memoryview(piece)
            piece = view[:size]
            self._unsent.appendleft(view[size:])
            self._cut += size
        else:
            self._cut = 0
        self._credit -= len(piece)
        self.size -= len(piece)
        if self._sent is not None and piece:
            _append(self._sent, piece)
        self.end_sent = self.complete and not self._unsent
        return piece

    def add_credit(self, size: int) -> None:
        self._credit += size

    def forget_sent(self) -> None:
        """The agent has taken the request, so it will not be sent again."""
        self._sent = None

    def rewind(self) -> None:
        """Start over, for another stream."""
        assert self._sent is not None
        self._unsent.extendleft(reversed(self._sent))
        self.size += sum(map(len, self._sent))
        self._sent, self._credit, self._cut, self.end_sent = [], WINDOW, 0, False

    def clear(self) -> None:
        self._unsent.clear()
        self._sent, self.size, self._cut = None, 0, 0


def _append(pieces: deque[bytes] | list[bytes], piece: bytes) -> None:
    if pieces and len(pieces[-1]) + len(piece) < _JOIN_BELOW:
        pieces[-1] = b"".join((pieces[-1], piece))
    else:
        pieces.append(piece)
