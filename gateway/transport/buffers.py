"""A worker's running totals of buffered bytes. The limits on them are in `Limits`."""

from dataclasses import dataclass

from gateway.config.limits import Limits


@dataclass(slots=True)
class BufferAccount:
    limits: Limits
    queued_bytes: int = 0
    response_bytes: int = 0

    def has_room(self, buffered: int) -> bool:
        """Whether a response that has `buffered` bytes waiting for its client may run on."""
        # Half is kept for what replicas have already been allowed to send.
        return (
            buffered < self.limits.response_buffer
            and self.response_bytes < self.limits.total_response_buffer // 2
        )

    @property
    def responses_overflow(self) -> bool:
        return self.response_bytes > self.limits.total_response_buffer
