"""One line a request, on standard output. A reader that falls behind loses lines, not traffic."""

import os
import queue
import re
import select
import threading
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

import orjson

from gateway.base import addresses
from gateway.base.errors import Failure
from gateway.base.logs import printable
from gateway.base.request import GRPC, WEBSOCKET, Request

_MAX_WAITING_LINES = 32_768
_LINES_PER_BATCH = 256
_CLOSE_SECONDS = 2.0
_BARE = re.compile(r'[^ "=\\]+')
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


class AccessLog:
    def __init__(self, form: str, descriptor: int = 1) -> None:
        self._format = _as_json if form == "json" else _as_text
        self._descriptor = descriptor
        self._lines: list[bytes] = []
        self._batches: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        # Counts of lines. The loop writes the first three, and the thread the others, so none
        # needs a lock.
        self._handed = self._refused = self._reported = 0
        self._taken = self._failed = 0
        self._writer = threading.Thread(target=self._write_all, name="access log", daemon=True)
        self._writer.start()

    def add(self, request: Request, seconds: float, failure: Failure | None) -> None:
        if request.info.route and not request.info.app:
            return  # /-/healthz or /-/routes
        self._lines.append(self._format(_fields(request, seconds, failure)))
        if len(self._lines) >= _LINES_PER_BATCH:
            self._hand_over()

    def flush(self) -> int:
        """Returns how many lines were lost since the last call."""
        self._hand_over()
        before, self._reported = self._reported, self._refused + self._failed
        return self._reported - before

    def close(self) -> None:
        self._hand_over()
        self._batches.put(None)
        self._writer.join(_CLOSE_SECONDS)

    def _hand_over(self) -> None:
        lines, self._lines = self._lines, []
        if self._handed - self._taken + len(lines) > _MAX_WAITING_LINES:
            self._refused += len(lines)
        elif lines:
            self._handed += len(lines)
            self._batches.put(lines)

    def _write_all(self) -> None:
        while (lines := self._batches.get()) is not None:
            for chunk in _chunks(lines):
                try:
                    self._write(b"".join(chunk))
                except OSError:
                    self._failed += len(chunk)
            self._taken += len(lines)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                time.sleep(0.01)


def _chunks(lines: list[bytes]) -> Iterator[list[bytes]]:
    """Workers share the pipe, and only writes this small are sure to stay in one piece."""
    chunk: list[bytes] = []
    size = 0
    for line in lines:
        if chunk and size + len(line) > select.PIPE_BUF:
            yield chunk
            chunk, size = [], 0
        chunk.append(line)
        size += len(line)
    yield chunk


def _fields(request: Request, seconds: float, failure: Failure | None) -> dict[str, Any]:
    """Leaves out the query and the headers, where clients put secrets."""
    if request.protocol == GRPC:
        method, path = "GRPC", request.method
    else:
        method = "WS" if request.protocol == WEBSOCKET else request.method
        path = (request.info.sent_path or request.raw_path).decode("latin-1")
    fields: dict[str, Any] = {
        "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        "method": printable(method, 32),
        "path": printable(path, 512),
        "status": request.info.outcome,
        "ms": round(seconds * 1000, 2),
    }
    trace = _TRACEPARENT.match(request.header(b"traceparent") or b"")
    texts = {
        "application": request.info.app,
        "split_from": request.info.source_app,
        "route": request.info.route,
        "cluster": request.info.cluster,
        "replica": request.info.replica_id,
        "request_id": request.id,
        "client": addresses.join(*request.client) if request.client else "",
        "key": request.caller.name if request.caller else "",
        "issuer": request.caller.issuer if request.caller else "",
        "model_id": request.model_id,
        "trace_id": trace[1].decode() if trace else "",
        "reason": failure.reason.name.lower() if failure else "",
    }
    fields |= {name: printable(text, 128) for name, text in texts.items() if text}
    if request.info.replica_id:
        fields["queue_ms"] = round(request.info.queue_seconds * 1000, 2)
    if request.info.replica_seconds is not None:
        fields["replica_ms"] = round(request.info.replica_seconds * 1000, 2)
    for name, value in (request.info.log_fields or {}).items():
        if value is not None:
            plain = value if isinstance(value, int | float) else printable(str(value), 128)
            fields.setdefault(name, plain)
    return fields


def _as_json(fields: dict[str, Any]) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def _as_text(fields: dict[str, Any]) -> bytes:
    words = [_word(fields.pop(name)) for name in ("time", "method", "path", "status")]
    words.append(f"{fields.pop('ms')}ms")
    words += [f"{name}={_word(value)}" for name, value in fields.items()]
    return f"{' '.join(words)}\n".encode()


def _word(value: Any) -> str:
    text = str(value)
    return text if _BARE.fullmatch(text) else orjson.dumps(text).decode()
