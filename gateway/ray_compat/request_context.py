"""Serve's metadata for a request, and the context that user code and handles read."""

from types import SimpleNamespace
from typing import Any

from ray.serve import context as serve_context
from ray.serve._private import common

from .adapter import CallKind, Head, ServeRequest

_HTTP = common.RequestProtocol.HTTP
_GRPC = common.RequestProtocol.GRPC
_BLANK_HEAD: Any = SimpleNamespace(
    method="", route="", request_id="", model_id="", session_id="", client=None
)


class ReplicaContexts:
    def __init__(self, app_name: str) -> None:
        self._app_name = app_name
        # Both are made now, so that a change in either class fails the install and no request.
        self.blank_request = self.describe("http", "", _BLANK_HEAD, "__call__")
        self._context_fields = vars(
            serve_context._RequestContext(
                route="",
                request_id="",
                _internal_request_id="",
                app_name=app_name,
                multiplexed_model_id="",
                grpc_context=None,
            )
        )
        # Assigned, because not every release's constructor takes it.
        self._context_fields["cancel_on_parent_request_cancel"] = True

    def describe(
        self, kind: CallKind, internal_id: str, head: Head, method_name: str
    ) -> ServeRequest:
        is_grpc = kind == "grpc"
        metadata = common.RequestMetadata(
            head.request_id,
            internal_id,
            call_method=method_name,
            route=head.route,
            app_name=self._app_name,
            multiplexed_model_id=head.model_id,
            is_streaming=True,
            _request_protocol=_GRPC if is_grpc else _HTTP,
        )
        # Assigned, because not every release's constructor takes them.
        metadata._http_method = "" if is_grpc else "WS" if kind == "websocket" else head.method
        metadata.session_id = head.session_id
        metadata._client = _client_text(head.client)
        return metadata  # type: ignore[no-any-return]

    def enter(self, internal_id: str, head: Head, request: Any) -> None:
        # The class is frozen, which makes its constructor several times slower than this.
        context = object.__new__(serve_context._RequestContext)
        fields = context.__dict__
        fields.update(self._context_fields)
        fields["route"] = head.route
        fields["request_id"] = head.request_id
        fields["_internal_request_id"] = internal_id
        fields["multiplexed_model_id"] = head.model_id
        fields["session_id"] = head.session_id
        fields["_client"] = _client_text(head.client)
        if request is not None:
            fields["grpc_context"] = request.grpc_context
        serve_context._serve_request_context.set(context)


def _client_text(client: tuple[str, int] | None) -> str:
    if not client:
        return ""
    host, port = client
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
