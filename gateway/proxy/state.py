"""The states of an exchange."""

from enum import Enum, auto


class State(Enum):
    """They follow in this order, though HELD returns to FILTERING. Any may lead to ENDED."""

    FILTERING = auto()  # the filters are reading the request's head
    HELD = auto()  # one of them is waiting for something
    CONNECTED = auto()  # it has an upstream, which the client has not yet let start
    DISPATCHED = auto()  # it is queued, or in a replica
    RESPONDING = auto()  # the response's head has left
    ENDED = auto()


# Module names, because looking up an enum's member is slow.
FILTERING, HELD, CONNECTED, DISPATCHED, RESPONDING, ENDED = State
