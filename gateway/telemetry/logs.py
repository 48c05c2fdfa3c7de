"""The gateway's own log, on standard error."""

import atexit
import contextlib
import logging
import logging.handlers
import queue

_lines: queue.Queue[logging.LogRecord] = queue.Queue(10_000)


class _DroppingHandler(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        # A terminal or collector that has stopped reading must not stop the traffic.
        with contextlib.suppress(queue.Full):
            self.queue.put_nowait(record)


def configure(role: str) -> None:
    stream = logging.StreamHandler()
    stream.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {role}: %(message)s"))
    listener = logging.handlers.QueueListener(_lines, stream)
    listener.start()
    atexit.register(listener.stop)
    logger = logging.getLogger("gateway")
    logger.addHandler(_DroppingHandler(_lines))
    logger.setLevel(logging.INFO)
    logger.propagate = False


def flush() -> None:
    _lines.join()
