"""How metrics, logs and spans name a request's method and its end, as Serve's proxy does."""

from gateway.base.request import GRPC, WEBSOCKET

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_CLEAN_CLOSES = ("101", "1000", "1001")


def method_label(protocol: str, method: str) -> str:
    """One of a few. Only the gRPC methods that the cluster serves ever become requests."""
    if protocol == WEBSOCKET:
        return "WS"
    return method if protocol == GRPC or method in _METHODS else "other"


def close_label(code: int) -> str:
    """For a WebSocket that its client closed. A client's own codes would be unbounded."""
    return str(int(code)) if code < 3000 else "other"


def is_error(protocol: str, outcome: str) -> bool:
    if protocol == GRPC:
        return outcome != "OK"
    if protocol == WEBSOCKET:
        return outcome not in _CLEAN_CLOSES
    return outcome.startswith(("4", "5"))
