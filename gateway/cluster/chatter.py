"""Shows what a deployed application prints, without the progress notes of Serve's own actors."""

import logging
import re
from typing import Any

from ray._private.ray_logging import global_worker_stdstream_dispatcher
from ray._private.worker import print_to_stdstream

_SERVE_ACTORS = ("ServeController", "ProxyActor", "HAProxyManager")
_RECORD_START = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) \d{4}-")


def silence() -> None:
    """Call after `ray.init`. A lower log level would silence the application's own logger too."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")
    global_worker_stdstream_dispatcher.add_handler("ray_print_logs", _Printer())


class _Printer:
    def __init__(self) -> None:
        # A record of many lines, such as a traceback, can span two batches.
        self._in_warning = False

    def __call__(self, batch: dict[str, Any]) -> None:
        if str(batch.get("actor_name")).startswith(_SERVE_ACTORS):
            batch = {**batch, "lines": list(filter(self._matters, batch["lines"]))}
        print_to_stdstream(batch, ignore_prefix=False)

    def _matters(self, line: str) -> bool:
        if start := _RECORD_START.match(line):
            self._in_warning = start[1] not in ("DEBUG", "INFO")
        return self._in_warning
