"""The `Server-Timing` header. It covers the time up to the response's head."""

from time import monotonic

from gateway.base.stream import Headers
from gateway.proxy.filter import Filter


class ServerTimingFilter(Filter):
    def on_response_head(self, status: int, headers: Headers) -> Headers:
        info, total = self.request.info, monotonic() - self.exchange.started_at
        queue, replica = info.queue_seconds, info.replica_seconds
        parts = {"total": total}
        if info.replica_id:
            parts["queue"] = queue
        # A stream's replica is still at work, so its time is not known yet.
        if replica is not None:
            parts |= {"replica": replica, "gateway": max(0, total - queue - replica)}
        text = ", ".join(f"{name};dur={value * 1000:.2f}" for name, value in parts.items())
        return [*headers, (b"server-timing", text.encode())]
