"""The gateway's own log, on standard error."""

import atexit
import contextlib
import logging
import os
import queue
import threading
import time

_FLUSH_SECONDS = 2.0
_LONGEST_MESSAGE = 8192

_entries: queue.Queue[str] = queue.Queue(10_000)


def printable(text: str, limit: int) -> str:
    """ASCII that can neither end a line nor steer a terminal."""
    text = text[:limit]
    if text.isascii() and text.isprintable():
        return text
    return text.encode("unicode_escape").decode()[:limit]


def without_controls(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Only an entry's first line starts at the margin, so no quoted text can pose as an entry.
        lines = self.format(record).split("\n")
        entry = "\n    ".join(without_controls(line[:_LONGEST_MESSAGE]) for line in lines)
        # A terminal or collector that has stopped reading must not stop the traffic.
        with contextlib.suppress(queue.Full):
            _entries.put_nowait(entry + "\n")


def configure(role: str) -> None:
    handler = _Handler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {role}: %(message)s"))
    threading.Thread(target=_write_all, name="log", daemon=True).start()
    atexit.register(flush)
    logger = logging.getLogger("gateway")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Left alone, asyncio would report a failed callback with a blocking write, on the loop.
    for name in ("asyncio", "opentelemetry"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).propagate = False


def flush() -> None:
    deadline = time.monotonic() + _FLUSH_SECONDS
    while _entries.unfinished_tasks and time.monotonic() < deadline:
        time.sleep(0.005)


def _write_all() -> None:
    while True:
        data = _entries.get().encode()
        # Not through sys.stderr, whose lock a stuck write would hold while Python exits.
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(2, data) :]
        _entries.task_done()
