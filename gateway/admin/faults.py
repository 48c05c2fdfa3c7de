"""Whose fault an error is: the client's, as with HTTP's 4xx, or the server's."""

from gateway.telemetry.metric import Labels

ERROR_METRICS = ("http_errors", "grpc_errors")

# Those that gRPC's own mapping to HTTP gives a 4xx.
_GRPC = (
    *("CANCELLED", "INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED"),
    *("RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNAUTHENTICATED"),
)
# The client broke the protocol or a policy, vanished, or closed with a code of its own.
_WEBSOCKET = ("1002", "1003", "1005", "1006", "1007", "1008", "1009", "other")
_CLIENTS = frozenset((*_GRPC, *_WEBSOCKET))


def is_clients(labels: Labels) -> bool:
    """`labels` are of one of `ERROR_METRICS`, and end with the code."""
    return labels[-1].startswith("4") or labels[-1] in _CLIENTS
