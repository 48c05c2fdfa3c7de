"""Keeps Ray's and Serve's own notes from hiding our messages and the application's output."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from ray._private.ray_logging import global_worker_stdstream_dispatcher
from ray._private.worker import print_to_stdstream

from gateway.base import logs
from gateway.base.errors import UserError

_SERVE_ACTORS = ("ServeController", "ProxyActor", "HAProxyManager")
_RECORD_START = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) \d{4}-")


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Delay all output, also that of Ray's C++ code. Drop it if a `UserError` says it better."""
    logs.flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as held:
        try:
            for descriptor in originals:
                os.dup2(held.fileno(), descriptor)
            yield
        except UserError:
            held.truncate(0)
            raise
        finally:
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            held.seek(0)
            os.write(2, held.read())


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
        elif batch.get("task_name") == "build_serve_application":
            # This task imports the application, which may print too.
            batch = {**batch, "lines": [n for n in batch["lines"] if " controller build_" not in n]}
        print_to_stdstream(batch, ignore_prefix=False)

    def _matters(self, line: str) -> bool:
        if start := _RECORD_START.match(line):
            self._in_warning = start[1] not in ("DEBUG", "INFO")
        return self._in_warning
