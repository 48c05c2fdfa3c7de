"""Collects the answer of a configured pair's prefill phase."""

from collections.abc import Callable

from gateway.base.errors import Failure, Reason
from gateway.base.stream import Downstream, Headers

_MAX_HANDOFF = 16 * 1024 * 1024
_TOO_LARGE = Failure(
    Reason.HANDLER_FAILED,
    f"Prefill's kv_transfer_params are over the limit of {_MAX_HANDOFF} bytes.",
)


class PrefillAnswer:
    """A `Downstream`. A good answer is prefill's kv_transfer_params; any other is the client's."""

    def __init__(self, client: Downstream, on_handoff: Callable[[bytes], None]) -> None:
        self._client = client
        self._on_handoff = on_handoff
        self._status = 0
        self._headers: Headers = ()
        self._body = bytearray()

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        self._status, self._headers = status, headers
        self.on_response_body(data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        self._body += data
        if len(self._body) > _MAX_HANDOFF:
            self._client.on_failure(_TOO_LARGE)
        elif end_stream and self._status == 200:
            self._on_handoff(bytes(self._body))
        elif end_stream:
            self._client.on_response_head(self._status, self._headers, bytes(self._body), True)

    def on_failure(self, failure: Failure) -> None:
        self._client.on_failure(failure)

    def is_writable(self) -> bool:
        return True

    def pause_reading(self) -> None:
        """The whole request is here already."""

    def resume_reading(self) -> None: ...
